"""The `tfbridge convert` command."""
