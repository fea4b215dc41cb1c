"""Text that a model generates: summaries, translations and continuations."""
