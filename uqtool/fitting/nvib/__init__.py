"""NVIB's step in a fit: by gradient, by a search, or from given taus."""
