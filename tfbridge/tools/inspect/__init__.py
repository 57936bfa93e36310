"""The `tfbridge inspect` command."""
