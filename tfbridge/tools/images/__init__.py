"""The commands that write image shards: `images` and `optimize`."""
