"""Finding a sidecar under a shard's fingerprint, or under the one that version 0.1 gave it.

A fingerprint is a hash of a shard's size, time and some of its bytes. It names the sidecars.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable
from typing import TypeVar

from tfbridge.records.format.shard import Shard
from tfbridge.sidecars.user_cache import user_cache

Found = TypeVar("Found")


def find_under_any_fingerprint(shard: Shard, find: Callable[[Shard], Found | None]) -> Found | None:
    """Return what `find` gives for a shard, or else for it under its fingerprint of version 0.1."""
    found = find(shard)
    if found is not None or shard.ends_fingerprint in (b"", shard.fingerprint):
        return found
    found = find(shard.with_old_fingerprint())
    return found if found is not None and _has_same_middle(shard) else None


def _has_same_middle(shard: Shard) -> bool:
    """Return whether the middle of a shard is as it was when its old sidecar was first used.

    The old fingerprint covers only the ends of a file. So the first call notes a hash of samples
    from across the file in the user's cache, and later calls compare with that.
    """
    name = hashlib.sha256(os.fsencode(shard.path.name) + shard.ends_fingerprint).hexdigest()[:32]
    note = user_cache() / "samples" / "v1" / name
    with contextlib.suppress(OSError):
        return note.read_bytes() == shard.samples
    with contextlib.suppress(OSError):
        note.write_bytes(shard.samples)
    return True
