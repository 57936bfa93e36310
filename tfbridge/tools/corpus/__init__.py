"""`tfbridge windows`, and the readers of text, CSV and token files that the tools share."""
