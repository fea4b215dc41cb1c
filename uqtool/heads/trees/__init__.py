"""Boosted trees as a table's frozen backbone, pooled with a Bayesian last layer."""
