"""The key-value store that the ranks of torch's default process group share.

Unlike a collective, it needs no other rank to take part, and cannot be confused with the program's
own collectives. Its methods raise RuntimeError once the process that keeps it has ended.
"""

from __future__ import annotations

import os

import torch.distributed as dist

from tfbridge.host import upstream


def has_store() -> bool:
    """Return whether this process is in a process group that has a store."""
    # A group on MPI has no store, and on older torch using its placeholder crashes.
    return dist.is_available() and dist.is_initialized() and dist.get_backend() != dist.Backend.MPI


def job_key(name: str) -> str:
    """Return the key for a name. It is new after a restart, which torchrun's store outlives."""
    restart_count = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    return f"tfbridge/{restart_count}/{name}"


def set_default(key: str, value: str) -> str:
    """Store `value` under `key` unless another rank came first. Return the first rank's value.

    The store's `compare_set` would do it in one call. But before torch 2.4 that allocates without
    the GIL, which crashes at random beside other threads, and always on Python 3.12.
    """
    store = upstream.default_store()
    if store.add(f"{key}/arrivals", 1) == 1:
        store.set(key, value)
        return value
    return bytes(store.get(key)).decode()  # The first rank has set it, or is just doing so.
