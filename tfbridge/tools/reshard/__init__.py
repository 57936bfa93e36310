"""The commands that deal records into new shards: `split` and `rebalance`."""
