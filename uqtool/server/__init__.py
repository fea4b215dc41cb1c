"""`serve`: a checkpoint behind HTTP."""
