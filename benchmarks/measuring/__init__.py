"""How the benchmarks measure: child processes, interleaved rounds and clocks."""
