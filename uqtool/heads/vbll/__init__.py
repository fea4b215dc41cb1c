"""Variational Bayesian last layers (arXiv 2404.11599)."""
