"""Refusing a second rank that writes the same output, which would replace the first one's records.

The ranks may come at any time, so a lock would not do. The first leaves a *claim* with its number:
in the temporary directory, which needs no process group, and in the job's store, which reaches the
other hosts. The output's own directory must hold only shards.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import socket
import sys
import tempfile

from tfbridge.distributed import launchers
from tfbridge.distributed.launchers import Rank
from tfbridge.errors import ArgumentError
from tfbridge.storage.discovery import Path, locate
from tfbridge.storage.mounts import is_shared_by_hosts


def claim_output(path: Path) -> None:
    """Raise if another rank of this job writes, or has written, this file or prefix."""
    job = _rank_in_job()
    if job is None or job.world_size == 1:
        return
    name = _name_among_hosts(path)
    for claim in _claim_on_host, _claim_in_store:
        first_rank = claim(name, job.rank)
        if first_rank != job.rank:
            raise ArgumentError(
                f"ranks {first_rank} and {job.rank} both write {locate(path)}, so only one's "
                "records would be kept. To write one set of shards together, give every rank a "
                "ShardedWriter with group=torch.distributed.group.WORLD, after init_process_group. "
                "Or write on one rank only, or give each rank a name of its own."
            )


def _rank_in_job() -> Rank | None:
    if sys.modules.get("torch"):  # Otherwise there is no process group, and torch is not loaded.
        from tfbridge.distributed.topology import group_rank

        if rank := group_rank():
            return rank
    with contextlib.suppress(ArgumentError):  # Writing needs no rank, so odd variables may stay.
        return launchers.launched_rank()
    return None


def _name_among_hosts(path: Path) -> str:
    """Return a name that is equal on two ranks only if the path is the same place for both."""
    name: str = locate(path)
    if not locate(path).is_remote:
        name = os.path.realpath(name)
        if not is_shared_by_hosts(name):
            name = f"{socket.gethostname()}:{name}"
    return _digest(name)


def _claim_on_host(name: str, rank: int) -> int:
    """Return the first rank to claim a name on this host."""
    with contextlib.suppress(OSError):  # The output itself may well be writable.
        directory = os.path.join(tempfile.gettempdir(), f"tfbridge-claims-{os.getuid()}")
        os.makedirs(directory, 0o700, exist_ok=True)
        link = os.path.join(directory, _digest(f"{launchers.job_name()}/{name}"))
        with contextlib.suppress(FileExistsError):
            os.symlink(str(rank), link)  # Unlike a file, it appears together with its content.
        return int(os.readlink(link))
    return rank


def _claim_in_store(name: str, rank: int) -> int:
    """Return the first rank to claim a name in the job's store, if there is one."""
    if not sys.modules.get("torch"):
        return rank
    from tfbridge.distributed import job_store

    with contextlib.suppress(RuntimeError):  # The rank that kept the store has ended.
        if job_store.has_store():
            return int(job_store.set_default(job_store.job_key(f"output/{name}"), str(rank)))
    return rank


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]
