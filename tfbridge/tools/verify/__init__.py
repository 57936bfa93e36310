"""The `tfbridge verify` command."""
