"""The `tfbridge rebalance` command."""
