"""Writers of the data that the benchmarks read."""
