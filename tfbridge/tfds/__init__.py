"""Datasets that TFDS prepared, read from their files alone."""
