"""A speech recogniser's words: each one's confidence, and a clip's expected error rate."""
