"""Carrying the rank, and the epoch that `set_epoch` chose, to DataLoader workers.

A worker's first pass uses what held when the worker was started, by fork or by pickling. Later
passes, which only persistent workers make, read a few integers of shared memory that
`set_epoch` writes. `EpochCounter` moves an iterable dataset's epoch on from there.
"""

from __future__ import annotations

import contextlib
import os
import weakref
from ctypes import c_int64
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawArray
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from tfbridge import moved
from tfbridge.distributed.topology import Placement, Topology
from tfbridge.errors import ArgumentError
from tfbridge.host import upstream

_EPOCH, _REVISION, _TOPOLOGY = 0, 1, slice(2, 5)
_UNRESOLVED = (0, 0, 0)
_INITIAL = (0, 0, *_UNRESOLVED)

# RawArray does this itself, but too late for a pickler that is already starting a worker.
upstream.allow_sharing(c_int64 * len(_INITIAL))


class EpochSnapshot(NamedTuple):
    """The epoch and the rank as they stood when a pass began."""

    epoch: int
    revision: int  # Counts the calls of set_epoch.
    topology: Topology | None  # None: to be resolved by whoever needs it.


class EpochState:
    """A dataset's epoch and rank, which reach its workers."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._moment = EpochSnapshot(0, 0, None)
        self._is_moment_fresh = False
        self._shared: Any = None
        self._owner = os.getpid()
        _live_states.add(self)

    @property
    def placement(self) -> Placement:
        return self._placement

    def set_epoch(self, epoch: int) -> None:
        self._moment = EpochSnapshot(epoch, self.now().revision + 1, self.now().topology)
        self._is_moment_fresh = True
        if not self._is_in_worker():
            self.publish()

    def anew(self) -> EpochState:
        """Another dataset's state, which starts at this one's epoch and then goes its own way."""
        other = EpochState(self._placement)
        if (moment := self.now()).revision:
            other.set_epoch(moment.epoch)
        return other

    def now(self) -> EpochSnapshot:
        """The epoch and the rank that a pass started now would use."""
        if not self._is_in_worker():
            return self._moment._replace(topology=None)
        if self._is_moment_fresh or self._shared is None:
            return self._moment
        topology = tuple(self._shared[_TOPOLOGY])
        resolved = None if topology == _UNRESOLVED else Topology(*topology)
        return EpochSnapshot(self._shared[_EPOCH], self._shared[_REVISION], resolved)

    def begin_pass(self) -> EpochSnapshot:
        moment = self.now()
        self._is_moment_fresh = False
        return moment

    def topology(self) -> Topology:
        """The rank and its cores."""
        return self.now().topology or self._placement.resolve()

    def published_topology(self) -> Topology | None:
        """Call `publish`, and return the rank that it found, if it found one."""
        self.publish()
        return self._moment.topology

    def publish(self) -> None:
        """Resolve the rank here, where the process group lives, for workers to find."""
        if self._is_in_worker():
            return
        self._own_shared_memory()
        topology = None
        with contextlib.suppress(ArgumentError):  # It is raised again where the rank is needed.
            topology = self._placement.resolve()
        self._moment = self._moment._replace(topology=topology)
        self._is_moment_fresh = True
        self._shared[:] = [*self._moment[:2], *(topology or _UNRESOLVED)[:3]]

    def _is_in_worker(self) -> bool:
        return self._owner != os.getpid() and get_worker_info() is not None

    def _own_shared_memory(self) -> None:
        # Ranks that were handed one dataset by their launcher must not write to the same place.
        if self._shared is None or self._owner != os.getpid():
            self._shared, self._owner = RawArray(c_int64, _INITIAL), os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is None:  # An ordinary copy, which may be loaded on any rank.
            return {**vars(self), "_shared": None, "_moment": self.now()._replace(topology=None)}
        self.publish()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _live_states.add(self)


_live_states: weakref.WeakSet[EpochState] = weakref.WeakSet()


def _publish_all() -> None:
    for state in list(_live_states):
        state.publish()


os.register_at_fork(before=_publish_all)


moved.keep_old_names(__name__)
