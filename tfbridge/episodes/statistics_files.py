"""Reading and writing the statistics that come with a policy's checkpoint."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfbridge.arrays import Array
from tfbridge.episodes.batches.windows import names
from tfbridge.episodes.dataset import Frames, steps_of
from tfbridge.episodes.statistics import NAMES
from tfbridge.errors import ArgumentError, InputError, MissingDataError
from tfbridge.storage.discovery import Path, locate

_SPELLINGS = {"p01": "q01", "p99": "q99"}  # Octo's.
_MAX_BYTES = 64 << 20


def read_statistics(path: Path, dataset: str | None = None) -> dict[str, dict[str, Array]]:
    """Read the statistics of each key, for `Normalizer`.

    Args:
        path: OpenVLA's or Octo's dataset_statistics.json, or openpi's norm_stats.json.
        dataset: which dataset's, if the file has several.
    """
    if (place := locate(path).found()) is None:
        raise MissingDataError(f"{path} is not a file. Name the JSON file of the statistics.")
    if place.pinned().size > _MAX_BYTES:
        raise _unfit(path, f"more than {_MAX_BYTES >> 20} MB")
    try:
        content = json.loads(place.read_bytes())
    except (ValueError, RecursionError) as error:
        raise _unfit(path, f"something that is not JSON in UTF-8 ({error})") from None
    if not _keys_in(content):
        datasets = {k: v for k, v in _items(content) if _keys_in(v)}
        if not datasets:
            raise _unfit(path, 'no key that has a "mean", a "min" or a "q01"')
        if dataset not in datasets and (dataset is not None or len(datasets) > 1):
            raise ArgumentError(
                f"{path} has the datasets {list(datasets)}: name one, not {dataset!r}"
            )
        content = datasets[next(iter(datasets)) if dataset is None else dataset]
    return {key: _figures(path, key, own) for key, own in _keys_in(content).items()}


def write_statistics(
    path: Path, datasets: Mapping[str, Frames], keys: Sequence[str] = ("action", "proprio")
) -> None:
    """Write OpenVLA's dataset_statistics.json, in place of any file that is there.

    A key that is normalised has the figures and the mask that are in use. As in OpenVLA, a dataset
    without "proprio" gets zeros for it.

    Args:
        path: the file to write.
        datasets: each `Frames`, by the name that inference will ask for.
        keys: the keys whose statistics are written.
    """
    if not (
        isinstance(datasets, Mapping) and all(isinstance(d, Frames) for d in datasets.values())
    ):
        raise ArgumentError(f'datasets must be like {{"bridge": Frames(...)}}, not {datasets!r}')
    content = {str(name): _entry(own, names("keys", keys)) for name, own in datasets.items()}
    locate(path).write_bytes(json.dumps(content, indent=2).encode() + b"\n")


def _entry(frames: Frames, keys: Sequence[str]) -> dict[str, Any]:
    (table, normalizers), entry = steps_of(frames), {}
    for key in keys:
        if key == "proprio" and key not in table.keys:
            figures = dict.fromkeys(NAMES, np.zeros_like(frames.statistics("action")["mean"]))
        else:
            figures = frames.statistics(key)
        if key in normalizers:
            used = normalizers[key].statistics
            shape = used["mask"].shape
            figures = {**{k: own for k, own in figures.items() if own.shape == shape}, **used}
        entry[key] = {name: own.tolist() for name, own in figures.items()}
    counts = {"num_transitions": int(table.bounds[-1]), "num_trajectories": frames.num_episodes}
    return {**entry, **counts}


def _items(node: Any) -> Any:
    return node.items() if isinstance(node, dict) else ()


def _keys_in(node: Any) -> dict[str, Any]:
    """The entries of a JSON object that are one key's statistics."""
    known = {*NAMES, *_SPELLINGS}
    return {
        key: own
        for key, own in _items(node)
        if any(name in known and not isinstance(value, dict) for name, value in _items(own))
    }


def _figures(path: Path, key: str, stored: dict[str, Any]) -> dict[str, Array]:
    figures = {}
    for spelling, values in stored.items():
        name = _SPELLINGS.get(spelling, spelling)
        if name in (*NAMES, "mask") and values is not None:
            try:
                own = np.array(values)
            except ValueError:
                own = np.array(None)
            if own.dtype.kind not in "bif" or (name == "mask" and not np.isin(own, (0, 1)).all()):
                raise _unfit(path, f"{str(values)[:60]} as the {spelling} of {key!r}")
            figures[name] = own.astype(bool if name == "mask" else np.float64)
    return figures


def _unfit(path: Path, found: str) -> InputError:
    return InputError(
        f"{path}: expected lists of numbers as in OpenVLA's dataset_statistics.json, found "
        f"{found}. Copy the file from the checkpoint again, or write it with write_statistics()."
    )
