"""Keeping a job's processes on the same data: ranks, epochs, and checks between ranks."""
