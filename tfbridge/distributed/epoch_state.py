"""Carrying the rank, and the epoch that `set_epoch` chose, to DataLoader workers.

A worker's first pass uses the snapshot that it got when it was started, by fork or by pickling.
Later passes, which only persistent workers make, read a few integers of shared memory that
`set_epoch` writes. `EpochCounter` advances an iterable dataset's epoch from there.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import weakref
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawArray
from typing import NamedTuple

from torch.utils.data import get_worker_info

from tfbridge import moved
from tfbridge.distributed.topology import Placement, Topology
from tfbridge.errors import ArgumentError
from tfbridge.host import upstream

# The layout of the shared integers.
_EPOCH = 0
_REVISION = 1
_TOPOLOGY = slice(2, 5)  # The rank, the world size and the cores.
_UNRESOLVED_TOPOLOGY = (0, 0, 0)
_INITIAL_VALUES = (0, 0, *_UNRESOLVED_TOPOLOGY)

# RawArray does this itself, but too late for a pickler that is already starting a worker.
upstream.allow_sharing(ctypes.c_int64 * len(_INITIAL_VALUES))


class EpochSnapshot(NamedTuple):
    """The epoch and the rank as they stood when a pass began."""

    epoch: int
    revision: int  # Counts the calls of set_epoch.
    topology: Topology | None  # None: to be resolved by whoever needs it.


class EpochState:
    """A dataset's epoch and rank, which reach its workers."""

    def __init__(self, placement: Placement) -> None:
        # Stored pickles contain these attribute names.
        self._placement = placement
        self._moment = EpochSnapshot(0, 0, None)  # This process's snapshot.
        self._is_moment_fresh = False  # Whether a worker's next pass uses it, not shared memory.
        self._shared: ctypes.Array[ctypes.c_int64] | None = None
        self._owner = os.getpid()
        _live_states.add(self)

    @property
    def placement(self) -> Placement:
        return self._placement

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch. Outside a worker, that reaches the workers too."""
        before = self.now()
        self._moment = EpochSnapshot(epoch, before.revision + 1, before.topology)
        self._is_moment_fresh = True
        if not self._is_in_worker():
            self.publish()

    def copy_for_new_dataset(self) -> EpochState:
        """Return an independent state for another dataset, which starts at this one's epoch."""
        other = EpochState(self._placement)
        snapshot = self.now()
        if snapshot.revision:
            other.set_epoch(snapshot.epoch)
        return other

    def now(self) -> EpochSnapshot:
        """Return the epoch and the rank that a pass would use if it began now."""
        if not self._is_in_worker():
            return self._moment._replace(topology=None)
        if self._is_moment_fresh or self._shared is None:
            return self._moment
        topology = None
        rank, world_size, cores = self._shared[_TOPOLOGY]
        if (rank, world_size, cores) != _UNRESOLVED_TOPOLOGY:
            topology = Topology(rank, world_size, cores)
        return EpochSnapshot(self._shared[_EPOCH], self._shared[_REVISION], topology)

    def begin_pass(self) -> EpochSnapshot:
        """Return `now()`, and make a worker's later passes read the shared memory."""
        snapshot = self.now()
        self._is_moment_fresh = False
        return snapshot

    def topology(self) -> Topology:
        """Return the rank and its cores."""
        return self.now().topology or self._placement.resolve()

    def publish_topology(self) -> Topology | None:
        """Call `publish`, and return the rank that it found, if it found one."""
        self.publish()
        return self._moment.topology

    def publish(self) -> None:
        """Resolve the rank here, where the process group lives. Share it and the epoch."""
        if self._is_in_worker():
            return
        shared = self._ensure_shared_memory()
        topology = None
        with contextlib.suppress(ArgumentError):  # It is raised again where the rank is needed.
            topology = self._placement.resolve()
        self._moment = self._moment._replace(topology=topology)
        self._is_moment_fresh = True
        fields = _UNRESOLVED_TOPOLOGY
        if topology is not None:
            fields = (topology.rank, topology.world_size, topology.cores)
        shared[:] = [self._moment.epoch, self._moment.revision, *fields]

    def _is_in_worker(self) -> bool:
        return self._owner != os.getpid() and get_worker_info() is not None

    def _ensure_shared_memory(self) -> ctypes.Array[ctypes.c_int64]:
        """Return the shared integers that this process writes, allocating them if need be."""
        # Ranks that were handed one dataset by their launcher must not write to the same place.
        if self._shared is None or self._owner != os.getpid():
            self._shared = RawArray(ctypes.c_int64, _INITIAL_VALUES)
            self._owner = os.getpid()
        return self._shared

    def __getstate__(self) -> dict[str, object]:
        if get_spawning_popen() is None:  # An ordinary copy, which may be loaded on any rank.
            return {**vars(self), "_shared": None, "_moment": self.now()._replace(topology=None)}
        self.publish()
        return vars(self)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        _live_states.add(self)


_live_states: weakref.WeakSet[EpochState] = weakref.WeakSet()


def _publish_all() -> None:
    for state in list(_live_states):
        state.publish()


os.register_at_fork(before=_publish_all)


moved.keep_old_names(__name__)
