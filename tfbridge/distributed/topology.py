"""Finding this process's rank, and its share of the host's cores.

The rank comes from the user's arguments, or else from torch.distributed, Horovod, torch_xla or a
launcher's environment variables, in that order.
"""

from __future__ import annotations

import socket
import sys
import zlib
from types import ModuleType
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
        rank, world_size, source = super()._replace(**changes)
        return RankInfo(rank, world_size, source, threads)

    __replace__ = _replace

    def __repr__(self) -> str:
        start = super().__repr__().removesuffix(")")
        return f"{start}, threads={self.threads})"


class Topology(NamedTuple):
    """A `Rank` with the cores that it may use."""

    rank: int
    world_size: int
    cores: int
    source: str = "the main process"


class Placement:
    """The caller's `rank`, `world_size` and `group`, in a form that can be pickled."""

    def __init__(self, rank: int | None, world_size: int | None, group: object) -> None:
        self._given: Rank | None = None
        if rank is not None or world_size is not None:
            if rank is None or world_size is None or group is not None:
                raise ArgumentError("give rank and world_size together, or group, or none of them")
            rank, world_size = checked_rank("rank", rank, "world_size", world_size)
            self._given = Rank(rank, world_size, "arguments")
        self._is_local = isinstance(group, str) and group == "local"
        self._members: list[int] | None = None  # The group's ranks in the whole job.
        if group is not None and not self._is_local:
            self._members = _members_of(group)

    def __repr__(self) -> str:
        if self._given:
            return f"rank={self._given.rank}, world_size={self._given.world_size}"
        if self._members is not None:
            return f"group=<ranks {self._members}>"
        if self._is_local:
            return 'group="local"'
        return "no rank or group"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Placement) and vars(self) == vars(other)

    @property
    def is_detected(self) -> bool:
        """Whether the caller gave none of the three."""
        return self._given is None and self._members is None and not self._is_local

    def peers(self, data: str) -> str | None:
        """Return a name for the ranks of the process group that divide `data` with this one.

        It is None if there are none.
        """
        job = group_rank()
        if job is None:
            return None
        topology = self.resolve()
        rank = topology.rank
        world_size = topology.world_size
        if world_size == 1:
            return None
        if rank == job.rank and world_size == job.world_size:
            return f"all {world_size}"
        if self._members is not None:
            return f"ranks {zlib.crc32(repr(self._members).encode())}"
        if self._is_local:
            return f"host {socket.gethostname()} from {job.rank - rank}"
        # Numbers do not say which ranks are meant. Those with other data may be another group.
        return f"{world_size} on {data}"

    def resolve(self) -> Topology:
        """Return this process's rank among those that divide the data, and its cores."""
        if self._given:
            job = self._given
            cores = cores_of_rank()
        else:
            job = _detect_rank()
            cores = cores_of_rank(job.world_size)
        rank, world_size, source = job
        if self._members is not None:
            if rank not in self._members:
                raise ArgumentError(f"rank {rank} is not in the group, which holds {self._members}")
            rank = self._members.index(rank)
            world_size = len(self._members)
            source = f"the process group of ranks {self._members}"
        elif self._is_local and world_size > 1:
            rank, world_size, source = _detect_local_rank(job)
        return Topology(rank, world_size, cores, source)


def _members_of(group: object) -> list[int]:
    """Return the global ranks of a process group, or of a device mesh of one dimension."""
    mesh_module = sys.modules.get("torch.distributed.device_mesh")
    if mesh_module and isinstance(group, mesh_module.DeviceMesh):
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


def cores_of_rank(world_size: int = 1) -> int:
    """Return this rank's share of the host's cores. `world_size` is a launcher's, if there is one.

    OMP_NUM_THREADS is ignored, as torchrun sets it to 1 on any host.
    """
    if local := _local_rank_from_framework():
        return share_of_cores(local.world_size)
    group = group_rank()
    num_ranks = launchers.ranks_on_host(group)
    if num_ranks is None:
        num_ranks = _guess_ranks_on_host(group.world_size if group else world_size)
    return share_of_cores(num_ranks)


def _guess_ranks_on_host(world_size: int) -> int:
    """Guess that there is a rank for each GPU, as is usual with PyTorch.

    A size that the user gave as an argument says nothing of this host, and must not be used here:
    JAX, for one, drives all its GPUs from one process.
    """
    if world_size <= 1:
        return 1
    return min(world_size, torch.cuda.device_count() or _MAX_GUESSED_RANKS)


def _detect_rank() -> Rank:
    """Return this process's rank in the whole job."""
    xla.refuse_spmd()
    spawned = xla.spawned_rank()  # First, as a process group cannot tell threads apart either.
    if group := group_rank():
        return group
    if horovod := _horovod():
        return Rank(horovod.rank(), horovod.size(), "Horovod")
    if spawned:
        return spawned
    return launchers.launched_rank() or Rank(0, 1, "no launcher")


def _detect_local_rank(job: Rank) -> Rank:
    """Return this process's rank among those of its job on this host."""
    if local := _local_rank_from_framework():
        return local
    if local := launchers.local_rank(job):
        return local
    raise ArgumentError(
        'group="local" needs a launcher that says how many ranks this host has, as torchrun does '
        "in LOCAL_WORLD_SIZE. Pass the local rank and that number as rank and world_size."
    )


def group_rank() -> Rank | None:
    """Return the rank in torch's default process group, if there is one."""
    if dist.is_available() and dist.is_initialized():
        return Rank(dist.get_rank(), dist.get_world_size(), "torch.distributed")
    return None


def _local_rank_from_framework() -> Rank | None:
    if horovod := _horovod():
        return Rank(horovod.local_rank(), horovod.local_size(), "Horovod's local rank")
    return xla.local_rank()


def _horovod() -> ModuleType | None:
    """Return Horovod's module, if the program has imported and initialized it."""
    module = sys.modules.get("horovod.torch")
    if module is not None and hasattr(module, "is_initialized") and module.is_initialized():
        return module
    return None
