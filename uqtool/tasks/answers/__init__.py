"""A language model's answer, and the chance that it is right."""
