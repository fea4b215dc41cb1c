"""A detector's boxes: each one's chance of being right, and which to keep."""
