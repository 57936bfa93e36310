"""Reading the rank, and the ranks on this host, from the environment variables of launchers.

A launcher is a program that starts a job's processes, such as torchrun, mpirun or srun. They nest,
and a process inherits the variables of every launcher above it. So a rank and its size always come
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
    """The names of the variables that a launcher sets."""

    rank: str
    size: str
    local_rank: str
    local_size: str

    @classmethod
    def with_prefix(cls, prefix: str) -> _Launcher:
        return cls(
            f"{prefix}_RANK", f"{prefix}_SIZE", f"{prefix}_LOCAL_RANK", f"{prefix}_LOCAL_SIZE"
        )


_TORCHRUN = _Launcher("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_DEEPSPEED = _TORCHRUN._replace(local_size="LOCAL_SIZE")
# Not SLURM_NTASKS: sbatch sets that for a lone process too, which would read a fraction.
_SLURM = _Launcher(
    "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"
)
_OUTER_LAUNCHERS = (
    _Launcher.with_prefix("HOROVOD"),
    _Launcher.with_prefix("OMPI_COMM_WORLD"),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    _Launcher.with_prefix("MV2_COMM_WORLD"),
    _SLURM,
)
_JOB_VARIABLES = (
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "MASTER_PORT",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "PMIX_NAMESPACE",
)


def launched_rank() -> Rank | None:
    """Return the rank that the innermost launcher gave this process, or None."""
    for launcher in _active_launchers():
        if launcher is _SLURM and slurm_shell.is_alone_in_shell():
            return Rank(0, 1, "an interactive Slurm shell")
        if rank := _read_rank(launcher.rank, launcher.size, _read_int(launcher.size)):
            return rank
    return None


def job_name() -> str:
    """Return a name that this job's ranks on this host share, and that other jobs do not have."""
    run_id = os.environ.get("TORCHELASTIC_RUN_ID", "none")  # That is also torchrun's default.
    has_id = run_id != "none" or "SLURM_STEP_ID" in os.environ or "PMIX_NAMESPACE" in os.environ
    values = [os.environ.get(name, "") for name in _JOB_VARIABLES]
    if not has_id:  # The launcher is the ranks' parent, unless a script comes between.
        values.append(str(os.getppid()))
    return "/".join(values)


def local_rank(job: Rank) -> Rank | None:
    """Return this process's rank among the ranks of its `job` that are on this host, or None."""
    for launcher, local_size in _local_sizes(job.rank, job.world_size):
        if rank := _read_rank(launcher.local_rank, launcher.local_size, local_size):
            return rank
    return None


def ranks_on_host(group: Rank | None) -> int | None:
    """Return how many ranks a launcher started on this host, or None if that is not known.

    `group` is this process's rank in its process group, if it has one.
    """
    launchers = _active_launchers()
    if not launchers:
        return None
    innermost = launchers[0]
    # The answer only sets a number of threads, which is not worth an error.
    with contextlib.suppress(ArgumentError):
        rank = _read_int(innermost.rank)
        size = _read_int(innermost.size) or 1
        if group and group.world_size >= size:  # The launched process may have started more.
            rank = group.rank
            size = group.world_size
        for _, local_size in _local_sizes(rank, size):
            return local_size
    return None


def checked_rank(rank_name: str, rank: int, size_name: str, size: int) -> tuple[int, int]:
    """Return a rank and a size as ints, or raise if they are invalid, calling them these names."""
    rank = require_int(rank_name, rank, minimum=0)
    size = require_int(size_name, size, minimum=1)
    if rank >= size:
        raise ArgumentError(f"{rank_name} is {rank}, but must be below {size_name}, {size}")
    return rank, size


def _active_launchers() -> list[_Launcher]:
    """Return the launchers whose variables are set, from the innermost out."""
    # These two share most names, so it takes others to tell whose local size is left over.
    if "CROSS_SIZE" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ:
        launchers = (_DEEPSPEED, _TORCHRUN, *_OUTER_LAUNCHERS)
    else:
        launchers = (_TORCHRUN, _DEEPSPEED, *_OUTER_LAUNCHERS)
    return [launcher for launcher in launchers if os.environ.get(launcher.size)]


def _local_sizes(rank: int | None, size: int) -> Iterator[tuple[_Launcher, int]]:
    """Yield the launchers that started this job's ranks, each with how many it put on this host.

    An outer one did if it gives the same rank, as when a script exports RANK from SLURM_PROCID.
    """
    launchers = _active_launchers()
    for launcher in launchers:
        if _read_int(launcher.size) != size:
            continue
        # A process group may renumber the innermost's ranks. Slurm's tasks often start their own.
        is_innermost = launcher.rank == launchers[0].rank and launcher is not _SLURM
        if is_innermost or rank in (None, _read_int(launcher.rank)):
            local_size = _read_local_size(launcher)
            if local_size is not None and 0 < local_size <= size:
                yield launcher, local_size


def _read_local_size(launcher: _Launcher) -> int | None:
    if launcher is _SLURM:
        return _slurm_tasks_on_node()
    return _read_int(launcher.local_size)


def _slurm_tasks_on_node() -> int | None:
    """Return this node's entry in Slurm's list of the number of tasks on each node."""
    text = os.environ.get(_SLURM.local_size)
    node = _read_int("SLURM_NODEID")
    if not text:
        return None
    counts = _parse_task_counts(text)
    if len(set(counts)) == 1:
        return counts[0]
    if node is not None and 0 <= node < len(counts):
        return counts[node]
    raise ArgumentError(
        f"{_SLURM.local_size} is {text!r}, which gives no number of tasks for SLURM_NODEID {node}. "
        'In place of group="local", pass the local rank and that number as rank and world_size.'
    )


def _parse_task_counts(text: str) -> list[int]:
    """Expand a list such as "8(x2),4" to 8, 8, 4. Return an empty list if it is malformed."""
    counts = []
    for entry in text.split(","):
        match = re.fullmatch(r"(?P<tasks>\d+)(?:\(x(?P<nodes>\d+)\))?", entry)
        if match is None:
            return []
        num_nodes = int(match["nodes"] or 1)
        counts += [int(match["tasks"])] * num_nodes
    return counts


def _read_rank(rank_name: str, size_name: str, size: int | None) -> Rank | None:
    """Read the variable `rank_name`, given the `size` that the variable `size_name` gave."""
    if size is None:
        return None
    rank = _read_int(rank_name)
    if rank is not None:
        rank, size = checked_rank(rank_name, rank, size_name, size)
        return Rank(rank, size, f"{rank_name} and {size_name}")
    if size > 1:
        raise ArgumentError(
            f"{size_name} is {size} but {rank_name} is not set, so this process cannot tell which "
            "records are its own. Call init_process_group first, or pass rank and world_size."
        )
    return None


def _read_int(name: str) -> int | None:
    """Return an environment variable as an int, or None if it is unset or empty."""
    text = os.environ.get(name)
    if not text:
        return None
    try:
        return int(text)
    except ValueError:
        raise ArgumentError(f"the variable {name} must be an integer, not {text!r}") from None
