"""VBLL under a hidden layer."""
