"""Decoding the part of an ordinary JPEG that a crop needs."""
