"""Noticing ranks that would repeat and miss records, because their datasets or epochs differ.

One rank may iterate alone, so nothing here waits for a rank to arrive or uses a collective. The
first rank to get somewhere leaves its values in the process group's store, and later ones compare.

- Settings are compared for datasets that the same line of the program created.
- Epochs are compared for passes that are joined by a collective, as the steps of DDP are. Ranks
  that are not joined may well be in different epochs.
"""

from __future__ import annotations

import hashlib
import json
import os
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from tfbridge.errors import ArgumentError
from tfbridge.host import upstream

_SAME_DATA = (
    "Give every rank the same files: the dataset divides them. Where each rank is meant to read "
    'data of its own, pass rank=0 and world_size=1, or group="local" for data of each host.'
)
_SAME_VALUES = "Pass the same values on every rank, and seed any generator that makes them."
_ADVICE = {
    "seed": "Give every rank the same seed: each still gets its own records and augmentations.",
    "data": _SAME_DATA,
    "num_records": _SAME_DATA,
    "epoch": (
        "Call set_epoch with the same number on every rank before each epoch, and load a saved "
        "state on every rank. Without set_epoch, a pass that one rank makes alone moves it on."
    ),
    "position": "Load the same saved state on every rank.",
}
_DIGESTS = "data", "frame_counts", "selection", "weights", "lengths"

_num_created: Counter[str] = Counter()
_num_joined: Counter[str] = Counter()


class Claim(NamedTuple):
    """What one rank takes to hold for all ranks in a pass."""

    settings: dict[str, Any]  # They hold in every pass over the dataset.
    place: dict[str, Any]  # Where in the run this pass is. If empty, it is not compared.

    @classmethod
    def of(cls, settings: dict[str, Any], place: dict[str, Any]) -> Claim:
        """Return a claim, without its `place` where ranks may rightly be in different epochs."""
        # Another thread reads ahead of the loop, and ranks with uneven steps drift apart.
        is_with_loop = threading.current_thread() is threading.main_thread()
        is_in_step = is_with_loop and settings["remainder"] != "uneven"
        return cls(settings, place if is_in_step else {})


def new_dataset_name() -> str:
    """Return a name that is the same on every rank for the dataset that is being created.

    It stands for the calls that led here, so a dataset that only one rank creates shifts no other.
    """
    frames = traceback.walk_stack(sys._getframe())
    calls = repr([(frame.f_code.co_name, line) for frame, line in frames])
    site = hashlib.sha256(calls.encode()).hexdigest()[:16]
    _num_created[site] += 1
    return f"{site}-{_num_created[site]}"


class Agreement:
    """One pass's comparison with the other ranks that call their dataset by the same `name`."""

    def __init__(self, name: str, claim: Claim) -> None:
        # torchrun's store outlives a restart.
        self._key = f"tfbridge/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"
        self._claim = claim
        self._collectives_at_start: int | None = None

    def check(self) -> bool:
        """Raise if another rank differs. Return whether to call it again, some steps later."""
        # A group on MPI has no store, and on older torch using its placeholder crashes.
        if not dist.is_initialized() or dist.get_backend() == dist.Backend.MPI:
            return False
        collectives = upstream.num_collectives()
        if self._collectives_at_start is None:
            self._collectives_at_start = collectives
            _compare(self._key, self._claim.settings)
            return bool(self._claim.place)
        if collectives == self._collectives_at_start:
            return True
        key = f"{self._key}/{self._collectives_at_start}"
        _num_joined[key] += 1  # Several passes may start between two collectives.
        _compare(f"{key}/{_num_joined[key]}", self._claim.place)
        return False


class PeriodicCheck:
    """Calls a function such as `Agreement.check` at steps 0, 1, 2, 4, ... while it asks to be."""

    def __init__(self, check: Callable[[], bool] | None = None) -> None:
        self._check = check

    def at(self, step: int) -> None:
        if self._check and step & (step - 1) == 0 and not self._check():
            self._check = None


def _first_value(key: str, value: str) -> str:
    """Return the `value` of the first rank that called this with `key`.

    The store's `compare_set` would do it in one call. But before torch 2.4 that allocates without
    the GIL, which crashes at random beside other threads, and always on Python 3.12.
    """
    store = upstream.default_store()
    if store.add(f"{key}/arrivals", 1) == 1:
        store.set(key, value)
        return value
    return bytes(store.get(key)).decode()  # The first rank has set it, or is just doing so.


def _compare(key: str, values: dict[str, Any]) -> None:
    """Store `values` under `key` if no rank has yet. Otherwise, raise unless they are the same."""
    rank = dist.get_rank()
    try:
        stored = _first_value(key, json.dumps([rank, values]))
    except RuntimeError:  # The rank that kept the store has ended, so it reads nothing more.
        return
    other_rank, others = json.loads(stored)
    names = [name for name in {**values, **others} if values.get(name) != others.get(name)]
    if not names:
        return
    differences = " and ".join(
        name if name in _DIGESTS else f"{name} ({others.get(name)!r} and {values.get(name)!r})"
        for name in names
    )
    advice = dict.fromkeys(_ADVICE.get(name, _SAME_VALUES) for name in names)
    raise ArgumentError(
        f"ranks {other_rank} and {rank} differ in {differences}, so they would not divide the "
        f"records evenly. {' '.join(advice)}"
    )
