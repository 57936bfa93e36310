"""Detecting ranks that would repeat and miss records, because their datasets or epochs differ.

One rank may iterate alone, so nothing here waits for a rank to arrive or uses a collective. The
first rank to get somewhere leaves its values in the process group's store, and later ones compare.

- Settings are compared for datasets that the same line of the program created.
- Epochs are compared for passes that a collective synchronizes, as it does the steps of DDP. Ranks
  that are not synchronized may well be in different epochs.
"""

from __future__ import annotations

import hashlib
import json
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch.distributed as dist

from tfbridge.distributed import job_store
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
# The values of these settings are hashes, which messages do not show.
_HASHED_SETTINGS = "data", "frame_counts", "packing", "selection", "weights", "lengths"

_num_datasets_by_call_site: Counter[str] = Counter()
_num_passes_by_key: Counter[str] = Counter()


class Claim(NamedTuple):
    """The values that one rank expects all ranks to share in a pass."""

    settings: dict[str, Any]  # They are the same in every pass over the dataset.
    progress: dict[str, Any]  # Where in the run this pass is. If empty, it is not compared.

    @classmethod
    def of(cls, settings: dict[str, Any], progress: dict[str, Any]) -> Claim:
        """Return the values, without `progress` where ranks may rightly be in different epochs."""
        # Another thread reads ahead of the loop, and ranks with uneven steps drift apart.
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and settings["remainder"] != "uneven":
            return cls(settings, progress)
        return cls(settings, {})


def new_dataset_name() -> str:
    """Return a name that is the same on every rank for the dataset that is being created.

    It is made from the call stack, so a dataset that only one rank creates changes no other's name.
    """
    frames = traceback.walk_stack(sys._getframe())
    calls = repr([(frame.f_code.co_name, line) for frame, line in frames])
    call_site = hashlib.sha256(calls.encode()).hexdigest()[:16]
    _num_datasets_by_call_site[call_site] += 1
    return f"{call_site}-{_num_datasets_by_call_site[call_site]}"


class Agreement:
    """One pass's comparison with the other ranks that call their dataset by the same `name`."""

    def __init__(self, name: str, claim: Claim) -> None:
        self._key = job_store.job_key(name)
        self._expected = claim
        self._collectives_at_start: int | None = None

    def check(self) -> bool:
        """Raise if another rank differs. Return whether to call this again, some steps later.

        The first call compares the settings. The first call after a collective compares the epochs.
        """
        if not job_store.has_store():
            return False
        num_collectives = upstream.num_collectives()
        if self._collectives_at_start is None:
            self._collectives_at_start = num_collectives
            _compare_with_first_rank(self._key, self._expected.settings)
            return bool(self._expected.progress)
        if num_collectives == self._collectives_at_start:
            return True
        key = f"{self._key}/{self._collectives_at_start}"
        _num_passes_by_key[key] += 1  # Several passes may start between two collectives.
        _compare_with_first_rank(f"{key}/{_num_passes_by_key[key]}", self._expected.progress)
        return False


class PeriodicCheck:
    """Calls a function such as `Agreement.check` at steps 0, 1, 2, 4, ... until it gives False."""

    def __init__(self, check: Callable[[], bool] | None = None) -> None:
        self._check = check

    def at(self, step: int) -> None:
        """Run the check if `step` is 0 or a power of two."""
        if self._check is None or step & (step - 1) != 0:
            return
        if not self._check():
            self._check = None


def _compare_with_first_rank(key: str, values: Mapping[str, object]) -> None:
    """Store `values` under `key` if no rank has yet. Otherwise, raise unless they are the same."""
    rank = dist.get_rank()
    try:
        stored = job_store.set_default(key, json.dumps([rank, values]))
    except RuntimeError:  # The rank that kept the store has ended, so it reads nothing more.
        return
    first_rank, first_values = json.loads(stored)
    all_names = {**values, **first_values}
    differing = [name for name in all_names if values.get(name) != first_values.get(name)]
    if not differing:
        return
    differences = []
    for name in differing:
        if name in _HASHED_SETTINGS:
            differences.append(name)
        else:
            differences.append(f"{name} ({first_values.get(name)!r} and {values.get(name)!r})")
    distinct_advice = dict.fromkeys(_ADVICE.get(name, _SAME_VALUES) for name in differing)
    raise ArgumentError(
        f"ranks {first_rank} and {rank} differ in {' and '.join(differences)}, so they would not "
        f"divide the records evenly. {' '.join(distinct_advice)}"
    )
