"""The resources of a process's host: cores, memory, threads, and other loaded libraries."""
