"""Tokens, and the text and CSV files that people save."""
