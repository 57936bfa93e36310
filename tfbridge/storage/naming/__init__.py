"""Telling from names alone which files of a listing are the data."""
