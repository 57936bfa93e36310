"""One feature of every record of a shard: found by a scan, and kept beside the indexes."""
