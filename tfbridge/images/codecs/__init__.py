"""Decoding JPEG, PNG and the other image formats."""
