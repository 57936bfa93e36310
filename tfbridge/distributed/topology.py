"""This process's rank, and its share of the host's cores."""

from __future__ import annotations

import socket
import sys
import zlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tfbridge.distributed import launchers, xla
from tfbridge.distributed.launchers import Rank, checked_rank
from tfbridge.errors import ArgumentError
from tfbridge.host.cores import share_of_cores
from tfbridge.pickling import pickled_publicly

_MAX_GUESSED_RANKS = 8  # On a host without GPUs.


@pickled_publicly
class RankInfo(Rank):
    """A tuple of a rank, the number of ranks and their source, with `threads` beside those."""

    threads: int | None = None  # Not a fourth item, because programs unpack three.

    def __new__(
        cls, rank: int, world_size: int, source: str, threads: int | None = None
    ) -> RankInfo:
        info = super().__new__(cls, rank, world_size, source)
        info.threads = threads
        return info

    def _replace(self, **changes: Any) -> RankInfo:
        threads = changes.pop("threads", self.threads)
        return RankInfo(*super()._replace(**changes), threads)

    __replace__ = _replace

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, threads={self.threads})"


class Topology(NamedTuple):
    """A `Rank` with the cores that it may use."""

    rank: int
    world_size: int
    cores: int
    source: str = "the main process"


class Placement:
    """The caller's `rank`, `world_size` and `group`, in a form that can be pickled."""

    def __init__(self, rank: int | None, world_size: int | None, group: Any) -> None:
        self._given: Rank | None = None
        if rank is not None or world_size is not None:
            if rank is None or world_size is None or group is not None:
                raise ArgumentError("give rank and world_size together, or group, or none of them")
            self._given = Rank(*checked_rank("rank", rank, "world_size", world_size), "arguments")
        self._is_local = isinstance(group, str) and group == "local"
        self._members = None if group is None or self._is_local else _members_of(group)

    def __repr__(self) -> str:
        if self._given:
            return f"rank={self._given.rank}, world_size={self._given.world_size}"
        if self._members is not None:
            return f"group=<ranks {self._members}>"
        return 'group="local"' if self._is_local else "no rank or group"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Placement) and vars(self) == vars(other)

    def peers(self, data: str) -> str | None:
        """Return a name for the ranks of the process group that divide `data` with this one.

        It is None if there are none.
        """
        job = _group_rank()
        if job is None:
            return None
        rank, world_size, *_ = self.resolve()
        if world_size == 1:
            return None
        if (rank, world_size) == job[:2]:
            return f"all {world_size}"
        if self._members is not None:
            return f"ranks {zlib.crc32(repr(self._members).encode())}"
        if self._is_local:
            return f"host {socket.gethostname()} from {job.rank - rank}"
        # Numbers do not say which ranks are meant. Those with other data may be another group.
        return f"{world_size} on {data}"

    def resolve(self) -> Topology:
        rank, world_size, source = job = self._given or _detect()
        cores = own_cores(1 if self._given else world_size)
        if self._members is not None:
            if rank not in self._members:
                raise ArgumentError(f"rank {rank} is not in the group, which holds {self._members}")
            rank, world_size = self._members.index(rank), len(self._members)
            source = f"the process group of ranks {self._members}"
        elif self._is_local and world_size > 1:
            rank, world_size, source = _detect_local(job)
        return Topology(rank, world_size, cores, source)


def _members_of(group: Any) -> list[int]:
    """Return the global ranks of a process group, or of a device mesh of one dimension."""
    meshes = sys.modules.get("torch.distributed.device_mesh")
    if meshes and isinstance(group, meshes.DeviceMesh):
        if group.ndim > 1:
            raise ArgumentError(
                f"group is a mesh of {group.ndim} dimensions, {group.mesh_dim_names}. Pass the one "
                'along which the data is divided, as in group=mesh["dp"]. If there are several, '
                "pass this rank's number among them as rank, and their count as world_size."
            )
        group = group.get_group()
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise ArgumentError(
            'group must be "local", or a process group or device mesh that holds this rank, not '
            f"{group!r}"
        )
    return dist.get_process_group_ranks(group)


def own_cores(world_size: int = 1) -> int:
    """This rank's share of the host's cores. `world_size` is that of a launcher, if there is one.

    OMP_NUM_THREADS is ignored, as torchrun sets it to 1 on any host.
    """
    if local := _frameworks_local_rank():
        return share_of_cores(local.world_size)
    group = _group_rank()
    ranks = launchers.ranks_on_host(group)
    if ranks is None:
        # PyTorch runs a process for each GPU. Sizes given as arguments say nothing of this host:
        # JAX, for one, drives all its GPUs from one process.
        most = group.world_size if group else world_size
        ranks = min(most, torch.cuda.device_count() or _MAX_GUESSED_RANKS) if most > 1 else 1
    return share_of_cores(ranks)


def _detect() -> Rank:
    xla.refuse_spmd()
    spawned = xla.spawned_rank()  # First, as a process group cannot tell threads apart either.
    if group := _group_rank():
        return group
    if horovod := _horovod():
        return Rank(horovod.rank(), horovod.size(), "Horovod")
    return spawned or launchers.launched_rank() or Rank(0, 1, "no launcher")


def _detect_local(job: Rank) -> Rank:
    if found := _frameworks_local_rank() or launchers.local_rank(job):
        return found
    raise ArgumentError(
        'group="local" needs a launcher that says how many ranks this host has, as torchrun does '
        "in LOCAL_WORLD_SIZE. Pass the local rank and that number as rank and world_size."
    )


def _group_rank() -> Rank | None:
    if dist.is_available() and dist.is_initialized():
        return Rank(dist.get_rank(), dist.get_world_size(), "torch.distributed")
    return None


def _frameworks_local_rank() -> Rank | None:
    if horovod := _horovod():
        return Rank(horovod.local_rank(), horovod.local_size(), "Horovod's local rank")
    return xla.local_rank()


def _horovod() -> Any:
    module = sys.modules.get("horovod.torch")
    return module if hasattr(module, "is_initialized") and module.is_initialized() else None  # type: ignore[union-attr]
