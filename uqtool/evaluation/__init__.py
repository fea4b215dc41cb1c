"""Scoring a predictor, and gathering the figures into a report."""
