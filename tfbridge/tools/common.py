"""Helpers that the tools share: progress bars, a threaded map, and checking an output path."""

from __future__ import annotations

import functools
import operator
import pathlib
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, TypeVar

from tqdm import tqdm

from tfbridge.errors import ArgumentError
from tfbridge.host.cores import allowed_cores
from tfbridge.host.prefetch import Job, run_ahead
from tfbridge.storage.discovery import Path
from tfbridge.storage.overlap import Inputs

Report = dict[str, Any]  # What a tool returns. The tool's docstring describes the keys.

_Input = TypeVar("_Input")
_Output = TypeVar("_Output")

_DEFAULT_MAX_THREADS = 8
MAX_IMAGE_THREADS = 64


def progress(action: str, total: int | None, unit: str) -> tqdm:
    """Return a progress bar, which is shown only on a terminal."""
    return tqdm(desc=action, total=total, unit=unit, unit_scale=True, leave=False, disable=None)


def map_in_order(
    work: Callable[[_Input], _Output],
    items: Iterable[_Input],
    max_threads: int = _DEFAULT_MAX_THREADS,
    size: Callable[[_Input], int] = lambda _: 0,
) -> Generator[_Output, None, None]:
    """Yield `work(item)` for each item, in order, computed ahead on threads.

    `size` estimates the bytes of memory that the work on an item takes.
    """
    take_only_result = operator.itemgetter(0)
    jobs = (Job([functools.partial(work, item)], take_only_result, size(item)) for item in items)
    return run_ahead(jobs, min(allowed_cores(), max_threads))


def check_figure_path(output: Path, inputs: Sequence[str], overwrite: bool) -> pathlib.Path:
    """Return the absolute path for a chart or contact sheet, or raise if it may not go there.

    It refuses a path that `inputs` match, where the figure would be read as a shard, and an
    existing file without `overwrite`.
    """
    path = pathlib.Path(output).expanduser().absolute()
    if source := Inputs(inputs).find_matching_input(str(path)):
        raise ArgumentError(f"{path} would be read as part of {source}. Write it elsewhere.")
    if path.exists() and not overwrite:
        raise ArgumentError(f"{path} exists. Replace it with --overwrite.")
    return path
