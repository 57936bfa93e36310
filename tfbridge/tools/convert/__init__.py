"""The `tfbridge convert` command and `write_records`, which write tables and datasets as shards."""
