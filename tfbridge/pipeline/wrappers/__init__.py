"""Caching, skipping and mixing: parts of a pipeline that wrap other parts."""
