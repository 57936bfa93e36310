"""The `tfbridge images` command."""
