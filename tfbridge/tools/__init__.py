"""Writing, checking and examining shards. Each tool is a function that returns a report."""
