"""Helpers that the tools share: progress bars, a threaded map, and checking a picture's path."""

from __future__ import annotations

import functools
import pathlib
from collections.abc import Callable, Generator, Iterable, Sequence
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
    """Return a tqdm progress bar, which is shown only on a terminal."""
    return tqdm(desc=action, total=total, unit=unit, unit_scale=True, leave=False, disable=None)


def in_order(
    work: Callable[[Any], Any],
    items: Iterable[Any],
    max_threads: int = _MAX_THREADS,
    size: Callable[[Any], int] = lambda _: 0,
) -> Generator[Any, None, None]:
    """Yield `work(item)` for each item, in order, computed ahead on threads.

    `size` estimates the bytes of memory that the work on an item takes.
    """
    jobs = (Job([functools.partial(work, own)], lambda done: done[0], size(own)) for own in items)
    return run_ahead(jobs, min(allowed_cores(), max_threads))


def picture_path(output: Path, inputs: Sequence[str], overwrite: bool) -> pathlib.Path:
    """Return the absolute path for a picture of some shards, if it may be written there.

    It refuses a path that `inputs` match, where the picture would be read as a shard, and an
    existing file without `overwrite`.
    """
    path = pathlib.Path(output).expanduser().absolute()
    if source := Inputs(inputs).covering(str(path)):
        raise ArgumentError(f"{path} would be read as part of {source}. Write it elsewhere.")
    if path.exists() and not overwrite:
        raise ArgumentError(f"{path} exists. Replace it with --overwrite.")
    return path
