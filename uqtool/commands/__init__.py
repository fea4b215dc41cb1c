"""The commands as library calls, one a file."""
