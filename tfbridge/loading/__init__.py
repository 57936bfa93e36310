"""The PyTorch side: datasets, ranks, threads and collation."""
