"""Which records each rank reads at each step, computed from integers alone, with no I/O."""
