"""`RecordWriter` and `ShardedWriter`, and the parts of them that the tools use too."""
