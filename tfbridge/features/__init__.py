"""Turning parsed features into arrays: what each spec reads, and how a cache stores the result."""
