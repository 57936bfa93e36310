"""What every tool needs: progress, threads, and a safe place for a picture."""

from __future__ import annotations

import functools
import pathlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tqdm import tqdm

from tfbridge.errors import ArgumentError
from tfbridge.host.cores import allowed_cores
from tfbridge.host.prefetch import Job, run_ahead
from tfbridge.storage.discovery import Path
from tfbridge.storage.overlap import Inputs

Report = dict[str, Any]

_MAX_THREADS = 8
MAX_IMAGE_THREADS = 64


def progress(action: str, total: int | None, unit: str) -> Any:
    """A bar on a terminal, and nothing elsewhere."""
    return tqdm(desc=action, total=total, unit=unit, unit_scale=True, leave=False, disable=None)


def in_order(
    work: Callable[[Any], Any],
    items: Iterable[Any],
    max_threads: int = _MAX_THREADS,
    size: Callable[[Any], int] = lambda _: 0,
) -> Iterator[Any]:
    """Yield `work` of each item, done ahead on threads. `size` estimates the bytes that takes."""
    jobs = (Job([functools.partial(work, own)], lambda done: done[0], size(own)) for own in items)
    return run_ahead(jobs, min(allowed_cores(), max_threads))


def picture_path(output: Path, inputs: Sequence[str], overwrite: bool) -> pathlib.Path:
    """Where a picture of some shards may go: not among them, where it would be read as one."""
    path = pathlib.Path(output).expanduser().absolute()
    if source := Inputs(inputs).covering(str(path)):
        raise ArgumentError(f"{path} would be read as part of {source}. Write it elsewhere.")
    if path.exists() and not overwrite:
        raise ArgumentError(f"{path} exists. Replace it with --overwrite.")
    return path
