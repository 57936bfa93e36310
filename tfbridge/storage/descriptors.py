"""Budgets of file descriptors, which keep a process below its limit on open files."""

from __future__ import annotations

import os
import resource

_MAX_SHARE = 1024
_READERS_DIVISOR = 4  # All readers together keep at most a quarter of the limit.
_UNLIMITED = 1 << 30

# An entry for each descriptor that a reader keeps. Changing a list needs no lock, which
# a reader that the garbage collector closes could not safely take.
_kept: list[None] = []


def share_of_descriptors(parts: int) -> int:
    """Return the limit on open files divided by `parts`, but at most 1,024."""
    return min(_open_file_limit() // parts, _MAX_SHARE)


def reserve_descriptor() -> bool:
    """Take a descriptor from the budget that all readers share. Return whether one was left."""
    _kept.append(None)
    if len(_kept) <= _open_file_limit() // _READERS_DIVISOR:
        return True
    release_descriptors(1)
    return False


def release_descriptors(count: int) -> None:
    """Give back descriptors that `reserve_descriptor` granted."""
    del _kept[:count]


def _open_file_limit() -> int:
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit < 0:
        return _UNLIMITED
    return soft_limit


# A worker's readers get a budget of their own, beside what it has inherited.
os.register_at_fork(after_in_child=_kept.clear)
