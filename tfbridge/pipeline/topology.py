"""This process's rank, and its share of the host's cores."""

from __future__ import annotations

import os
import sys
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tfbridge.errors import ArgumentError, require_int
from tfbridge.host.cores import share_of_cores


class RankInfo(NamedTuple):
    """A rank, the number of ranks, and where those were learned."""

    rank: int
    world_size: int
    source: str


class Topology(NamedTuple):
    """A `RankInfo` with the cores that the rank may use."""

    rank: int
    world_size: int
    cores: int
    source: str = "the main process"


class _Launcher(NamedTuple):
    rank: str
    size: str
    local_rank: str
    local_size: str
    binds_cores: bool


def _mpi(prefix: str) -> _Launcher:
    return _Launcher(
        f"{prefix}_RANK", f"{prefix}_SIZE", f"{prefix}_LOCAL_RANK", f"{prefix}_LOCAL_SIZE", True
    )


_LAUNCHERS = (
    _Launcher("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", False),
    _Launcher("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE", False),
    _mpi("OMPI_COMM_WORLD"),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", True),
    _mpi("MV2_COMM_WORLD"),
    # Not SLURM_NTASKS: sbatch sets that for a lone process too, which would read a fraction.
    _Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "", True),
)


class Placement:
    """The caller's `rank`, `world_size` and `group`, in a form that can be pickled."""

    def __init__(self, rank: int | None, world_size: int | None, group: Any) -> None:
        self._given: RankInfo | None = None
        if rank is not None or world_size is not None:
            if rank is None or world_size is None or group is not None:
                raise ArgumentError("give rank and world_size together, or group, or none of them")
            self._given = RankInfo(*_checked("rank", rank, "world_size", world_size), "arguments")
        self._is_local = isinstance(group, str) and group == "local"
        self._members: list[int] | None = None
        if group is not None and not self._is_local:
            if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
                raise ArgumentError(
                    f'group must be "local" or a process group that holds this rank, not {group!r}'
                )
            self._members = dist.get_process_group_ranks(group)

    def resolve(self) -> Topology:
        rank, world_size, source = self._given or _detect()
        cores = own_cores(world_size)
        if self._members is not None:
            if rank not in self._members:
                raise ArgumentError(f"rank {rank} is not in the group, which holds {self._members}")
            rank, world_size = self._members.index(rank), len(self._members)
            source = f"the process group of ranks {self._members}"
        elif self._is_local and world_size > 1:
            rank, world_size, source = _detect_local()
        return Topology(rank, world_size, cores, source)


def _detect() -> RankInfo:
    if dist.is_available() and dist.is_initialized():
        return RankInfo(dist.get_rank(), dist.get_world_size(), "torch.distributed")
    if horovod := _horovod():
        return RankInfo(horovod.rank(), horovod.size(), "Horovod")
    for launcher in _LAUNCHERS:
        if found := _pair(launcher.rank, launcher.size):
            return found
    return RankInfo(0, 1, "no launcher")


def _detect_local() -> RankInfo:
    if horovod := _horovod():
        return RankInfo(horovod.local_rank(), horovod.local_size(), "Horovod's local rank")
    launcher = _launcher()
    if launcher and (found := _pair(launcher.local_rank, launcher.local_size)):
        return found
    raise ArgumentError(
        'group="local" needs a launcher that says how many ranks this host has, as torchrun does '
        "in LOCAL_WORLD_SIZE. Pass the local rank and that number as rank and world_size."
    )


def _horovod() -> Any:
    module = sys.modules.get("horovod.torch")
    return module if hasattr(module, "is_initialized") and module.is_initialized() else None  # type: ignore[union-attr]


def _launcher() -> _Launcher | None:
    return next((launcher for launcher in _LAUNCHERS if os.environ.get(launcher.size)), None)


def _pair(rank_name: str, size_name: str) -> RankInfo | None:
    size = _variable(size_name)
    if size is None:
        return None
    rank = _variable(rank_name)
    if rank is not None:
        return RankInfo(*_checked(rank_name, rank, size_name, size), f"{rank_name} and {size_name}")
    if size > 1:
        raise ArgumentError(
            f"{size_name} is {size} but {rank_name} is not set, so this process cannot tell which "
            "records are its own. Call init_process_group first, or pass rank and world_size."
        )
    return None


def _variable(name: str) -> int | None:
    text = os.environ.get(name)
    try:
        return int(text) if text else None
    except ValueError:
        raise ArgumentError(f"the variable {name} must be an integer, not {text!r}") from None


def _checked(rank_name: str, rank: int, size_name: str, size: int) -> tuple[int, int]:
    rank, size = require_int(rank_name, rank, 0), require_int(size_name, size, 1)
    if rank >= size:
        raise ArgumentError(f"{rank_name} is {rank}, but must be below {size_name}, {size}")
    return rank, size


def own_cores(world_size: int = 1) -> int:
    """This rank's share of the host's cores.

    OMP_NUM_THREADS is ignored, as torchrun sets it to 1 on any host.
    """
    launcher = _launcher()
    local_size = os.environ.get(launcher.local_size, "") if launcher else ""
    if local_size.isdigit():
        neighbours = max(int(local_size), 1)
    else:
        neighbours = (
            min(world_size, torch.cuda.device_count() or world_size) if world_size > 1 else 1
        )
    return share_of_cores(neighbours, bool(launcher and launcher.binds_cores))
