"""Variational classification (arXiv 2305.10406)."""
