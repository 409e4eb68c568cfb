"""Other systems doing the same work. Each file runs in that system's own environment."""
