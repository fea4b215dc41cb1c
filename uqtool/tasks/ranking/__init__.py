"""A reranker's passages: each one's chance of being relevant, and which to keep."""
