"""Heads for questions of yes or no: whether an answer is right, and whether a label applies."""
