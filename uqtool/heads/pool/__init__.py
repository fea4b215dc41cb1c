"""Learning from unlabelled rows, and choosing which of them to label."""
