"""Helpers that the tools share: progress bars, and checking an output path."""

from __future__ import annotations

import os
import pathlib
import sys
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from tfbridge.errors import ArgumentError
from tfbridge.storage.discovery import Path
from tfbridge.storage.location import Location
from tfbridge.storage.overlap import Inputs

Report = dict[str, Any]  # What a tool returns. The tool's docstring describes the keys.

MAX_IMAGE_THREADS = 64


def progress(action: str, total: int | None, unit: str) -> tqdm:
    """Return a progress bar, which is shown only on a terminal."""
    return tqdm(desc=action, total=total, unit=unit, unit_scale=True, leave=False, disable=None)


def dataset_files(source: object, stem: str) -> list[Location]:
    """Return the files of `source`, if it is our dataset, whose names start with `stem`."""
    if not sys.modules.get("torch"):  # Then it is none, and torch is not loaded for nothing.
        return []
    from tfbridge.datasets.epoch_samples import pipelines_in

    catalogs = [catalog for parts in pipelines_in(source) for catalog in parts.source.info.catalogs]
    paths = [shard.path for catalog in catalogs for shard in catalog.shards]
    return [path for path in paths if os.path.basename(os.path.realpath(path)).startswith(stem)]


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
