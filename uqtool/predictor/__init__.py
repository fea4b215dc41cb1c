"""Predictors, and how they are stored and read again."""
