"""The `tfbridge optimize` command."""
