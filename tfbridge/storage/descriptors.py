"""How many files a process keeps open."""

from __future__ import annotations

import os
import resource

_MAX_SHARE = 1024
_PARTS_FOR_READERS = 4

# An entry for each descriptor that a reader keeps. Changing a list needs no lock, which
# a reader that the garbage collector closes could not safely take.
_kept: list[None] = []


def share_of_descriptors(parts: int) -> int:
    """Return one of so many `parts` of the limit on open files, and at most 1,024."""
    return min(_limit() // parts, _MAX_SHARE)


def reserve_descriptor() -> bool:
    """Take a descriptor from the budget that all readers share, and say whether one was left."""
    _kept.append(None)
    if len(_kept) <= _limit() // _PARTS_FOR_READERS:
        return True
    release_descriptors(1)
    return False


def release_descriptors(count: int) -> None:
    """Give back descriptors that `reserve_descriptor` granted."""
    del _kept[:count]


def _limit() -> int:
    soft_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1 << 30 if soft_limit < 0 else soft_limit


# A worker's readers get a budget of their own, beside what it has inherited.
os.register_at_fork(after_in_child=_kept.clear)
