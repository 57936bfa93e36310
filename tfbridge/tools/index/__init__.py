"""The `tfbridge index` command."""
