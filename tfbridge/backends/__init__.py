"""Batch parsing and pixel work, implemented more than once behind `interface.py`."""
