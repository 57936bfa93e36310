"""The `tfbridge compile` command."""
