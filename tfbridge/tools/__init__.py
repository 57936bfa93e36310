"""Making, mending and examining files, as plain functions that return reports."""
