"""Interchangeable ways to check, parse and render a batch, which all give the same results."""
