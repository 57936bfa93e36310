"""The commands that only read shards: `inspect`, `verify` and `index`."""
