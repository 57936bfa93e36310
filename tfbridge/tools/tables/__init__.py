"""`tfbridge convert`: tables and datasets to shards, a batch of columns at a time."""
