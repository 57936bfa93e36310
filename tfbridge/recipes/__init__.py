"""Transforms that run on threads, from fields straight into a batch."""
