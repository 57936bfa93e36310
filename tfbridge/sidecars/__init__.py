"""Files that are derived from a shard and kept for later runs, such as its index."""
