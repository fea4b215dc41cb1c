"""Files on disk: where inputs are, checkpoint folders, the cache, and safe writing."""
