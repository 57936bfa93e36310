"""The benchmarks, one in each module. Each has a function `run`, which run.py calls."""
