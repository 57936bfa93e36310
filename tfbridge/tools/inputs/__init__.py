"""The readers of text, CSV, JSON and Parquet that the tools share, from files and pipes."""
