"""What launchers say in environment variables: the rank, and the ranks on this host.

A process inherits the variables of every launcher above it, so a rank and its size always come
from one launcher, and a local size only from a launcher that started these very ranks.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from tfbridge.distributed import slurm_shell
from tfbridge.errors import ArgumentError, require_int


class Rank(NamedTuple):
    """A rank, the number of ranks, and where those were learned."""

    rank: int
    world_size: int
    source: str


class _Launcher(NamedTuple):
    rank: str
    size: str
    local_rank: str
    local_size: str


def _prefixed(prefix: str) -> _Launcher:
    return _Launcher(*(f"{prefix}_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")))


_TORCHRUN = _Launcher("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_DEEPSPEED = _TORCHRUN._replace(local_size="LOCAL_SIZE")
# Not SLURM_NTASKS: sbatch sets that for a lone process too, which would read a fraction.
_SLURM = _Launcher(
    "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"
)
_OUTER = (
    _prefixed("HOROVOD"),
    _prefixed("OMPI_COMM_WORLD"),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    _prefixed("MV2_COMM_WORLD"),
    _SLURM,
)


def launched_rank() -> Rank | None:
    """The rank that the innermost launcher gave this process."""
    for launcher in _present():
        if launcher is _SLURM and slurm_shell.is_alone_in_shell():
            return Rank(0, 1, "an interactive Slurm shell")
        if found := _pair(launcher.rank, launcher.size, _variable(launcher.size)):
            return found
    return None


def local_rank(job: Rank) -> Rank | None:
    """This process's place among the ranks of its `job` that are on this host."""
    for launcher, size in _local_sizes(job.rank, job.world_size):
        if found := _pair(launcher.local_rank, launcher.local_size, size):
            return found
    return None


def ranks_on_host(group: Rank | None) -> int | None:
    """How many ranks a launcher started on this host, given this process's `group`, if any."""
    with contextlib.suppress(ArgumentError):  # A count of threads is not worth an error.
        for launcher in _present()[:1]:
            rank, size = _variable(launcher.rank), _variable(launcher.size) or 1
            if group and group.world_size >= size:  # The launched process may have started more.
                rank, size, _ = group
            return next((local_size for _, local_size in _local_sizes(rank, size)), None)
    return None


def checked_rank(rank_name: str, rank: int, size_name: str, size: int) -> tuple[int, int]:
    """A rank and a size that go together. Errors call them by these names."""
    rank, size = require_int(rank_name, rank, 0), require_int(size_name, size, 1)
    if rank >= size:
        raise ArgumentError(f"{rank_name} is {rank}, but must be below {size_name}, {size}")
    return rank, size


def _present() -> list[_Launcher]:
    """The launchers whose variables are set, from the innermost out."""
    # These two share most names, so it takes others to tell whose local size is left over.
    is_deepspeed = "CROSS_SIZE" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ
    inner = (_DEEPSPEED, _TORCHRUN) if is_deepspeed else (_TORCHRUN, _DEEPSPEED)
    return [launcher for launcher in (*inner, *_OUTER) if os.environ.get(launcher.size)]


def _local_sizes(rank: int | None, size: int) -> Iterator[tuple[_Launcher, int]]:
    """The launchers that started this job's ranks, each with the number that it put on this host.

    An outer one did if it gives the same rank, as when a script exports RANK from SLURM_PROCID.
    """
    launchers = _present()
    for launcher in launchers:
        # A process group may renumber the innermost's ranks. Slurm's tasks often start their own.
        is_innermost = launcher.rank == launchers[0].rank and launcher is not _SLURM
        if _variable(launcher.size) != size:
            continue
        if is_innermost or rank in (None, _variable(launcher.rank)):
            local_size = _slurm_tasks() if launcher is _SLURM else _variable(launcher.local_size)
            if local_size is not None and 0 < local_size <= size:
                yield launcher, local_size


def _slurm_tasks() -> int | None:
    """This node's entry in a list such as "8(x2),4", which stands for 8, 8, 4."""
    text, node = os.environ.get(_SLURM.local_size), _variable("SLURM_NODEID")
    if not text:
        return None
    runs = [re.fullmatch(r"(\d+)(?:\(x(\d+)\))?", part) for part in text.split(",")]
    counts = [int(run[1]) for run in runs if run for _ in range(int(run[2] or 1))]
    if all(runs) and len(set(counts)) == 1:
        return counts[0]
    if all(runs) and node is not None and 0 <= node < len(counts):
        return counts[node]
    raise ArgumentError(
        f"{_SLURM.local_size} is {text!r}, which gives no number of tasks for SLURM_NODEID {node}. "
        'In place of group="local", pass the local rank and that number as rank and world_size.'
    )


def _pair(rank_name: str, size_name: str, size: int | None) -> Rank | None:
    if size is None:
        return None
    rank = _variable(rank_name)
    if rank is not None:
        return Rank(*checked_rank(rank_name, rank, size_name, size), f"{rank_name} and {size_name}")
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
