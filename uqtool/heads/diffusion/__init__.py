"""Last layers whose weights come from a diffusion sampler (arXiv 2408.03746)."""
