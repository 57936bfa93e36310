"""Building and keeping indexes, so that a dataset opens quickly the next time."""
