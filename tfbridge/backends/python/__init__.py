"""The reference backend, in Python and NumPy."""
