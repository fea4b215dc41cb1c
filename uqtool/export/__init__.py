"""A checkpoint as files that serve it without torch."""
