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
from collections import Counter
from collections.abc import Iterator

from tfbridge.distributed import launchers
from tfbridge.distributed.launchers import Rank
from tfbridge.errors import ArgumentError
from tfbridge.storage.discovery import Path, locate
from tfbridge.storage.mounts import is_shared_by_hosts

_CHUNK_BYTES = 1 << 20

# How often this process has written each file, by path and rank. Ranks compare their nth writes.
_num_writes: Counter[tuple[str, int]] = Counter()


def claim_output(prefix: Path) -> None:
    """Raise if another rank of this job writes, or has written, shards with this prefix."""
    rank = _rank_among_several()
    if rank is None:
        return
    for first_claim in _first_claims(_name_among_hosts(prefix), str(rank)):
        if first_claim != str(rank):
            raise _second_rank_error(first_claim, rank, prefix)


def claim_file(path: str, finished: str) -> None:
    """Raise if another rank of this job has written other bytes to `path` than `finished` holds.

    Ranks that all write the same file lose nothing, as it is replaced in one step.
    """
    rank = _rank_among_several()
    if rank is None:
        return
    _num_writes[path, rank] += 1
    name = f"{_name_among_hosts(path)}/{_num_writes[path, rank]}"
    content = _digest_of_file(finished)
    for first_claim in _first_claims(name, f"{rank}:{content}"):
        first_rank, _, first_content = first_claim.partition(":")
        if first_rank != str(rank) and first_content != content:
            raise _second_rank_error(first_rank, rank, path)


def _second_rank_error(first_rank: str, rank: int, path: Path) -> ArgumentError:
    return ArgumentError(
        f"ranks {first_rank} and {rank} both write {locate(path)}, so only one's records would be "
        "kept. To write one set of shards together, give every rank a ShardedWriter with "
        "group=torch.distributed.group.WORLD, after init_process_group. Or write on one rank only, "
        "or give each rank a name of its own."
    )


def _rank_among_several() -> int | None:
    """Return this process's rank in its job, or None if it is alone."""
    job = _rank_in_job()
    if job is None or job.world_size == 1:
        return None
    return job.rank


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
    location = locate(path)
    if location.is_remote:
        return _digest(location)
    real_path = os.path.realpath(location)
    if is_shared_by_hosts(real_path):
        return _digest(real_path)
    return _digest(f"{socket.gethostname()}:{real_path}")


def _first_claims(name: str, claim: str) -> Iterator[str]:
    """Make a claim on this host and in the job's store. Yield the earliest that each has."""
    with contextlib.suppress(OSError):  # The output itself may well be writable.
        directory = os.path.join(tempfile.gettempdir(), f"tfbridge-claims-{os.getuid()}")
        os.makedirs(directory, 0o700, exist_ok=True)
        link = os.path.join(directory, _digest(f"{launchers.job_name()}/{name}"))
        with contextlib.suppress(FileExistsError):
            os.symlink(claim, link)  # Unlike a file, it appears together with its content.
        yield os.readlink(link)
    if sys.modules.get("torch"):
        from tfbridge.distributed import job_store

        with contextlib.suppress(RuntimeError):  # The rank that kept the store has ended.
            if job_store.has_store():
                yield job_store.set_default(job_store.job_key(f"output/{name}"), claim)


def _digest_of_file(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]
