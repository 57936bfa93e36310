"""What this machine offers a process: cores, memory, threads, and the libraries beside us."""
