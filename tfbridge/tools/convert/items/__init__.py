"""The sources of `write_records` that are read item by item: datasets and iterables."""
