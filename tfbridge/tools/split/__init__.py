"""The `tfbridge split` command."""
