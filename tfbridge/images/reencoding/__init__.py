"""Changing stored images, for the `images` and `optimize` commands."""
