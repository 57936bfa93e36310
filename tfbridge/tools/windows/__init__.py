"""The `tfbridge windows` command."""
