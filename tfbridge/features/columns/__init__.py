"""Columns: one key's values in every record of a shard, scanned once and stored like an index."""
