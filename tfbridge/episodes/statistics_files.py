"""Reading and writing the statistics that come with a policy's checkpoint."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

import numpy as np

from tfbridge.arrays import Array
from tfbridge.episodes.batches.windows import checked_keys
from tfbridge.episodes.dataset import Frames, table_and_normalizers
from tfbridge.episodes.statistics import STATISTIC_NAMES
from tfbridge.errors import ArgumentError, InputError, MissingDataError
from tfbridge.storage.discovery import Path, locate

_OCTO_NAMES = {"p01": "q01", "p99": "q99"}
_MAX_BYTES = 64 << 20


def read_statistics(path: Path, dataset: str | None = None) -> dict[str, dict[str, Array]]:
    """Read the statistics of each key, for `Normalizer`.

    Args:
        path: OpenVLA's or Octo's dataset_statistics.json, or openpi's norm_stats.json.
        dataset: which dataset's, if the file has several.
    """
    content = _read_json(path)
    by_key = _find_statistics(content)
    if not by_key:  # They may be one level down, under the name of each dataset.
        by_key = _choose_dataset(path, content, dataset)
    return {key: _parse_statistics(path, key, stored) for key, stored in by_key.items()}


def write_statistics(
    path: Path, datasets: Mapping[str, Frames], keys: Sequence[str] = ("action", "proprio")
) -> None:
    """Write OpenVLA's dataset_statistics.json, replacing any file that is there.

    A key that is normalised gets the statistics and the mask that are in use. As in OpenVLA, a
    dataset without "proprio" gets zeros for it.

    Args:
        path: the file to write.
        datasets: each `Frames`, by the name that inference will ask for.
        keys: the keys whose statistics are written.
    """
    is_valid = isinstance(datasets, Mapping) and all(
        isinstance(frames, Frames) for frames in datasets.values()
    )
    if not is_valid:
        raise ArgumentError(f'datasets must be like {{"bridge": Frames(...)}}, not {datasets!r}')
    content = {
        str(name): _describe_dataset(frames, checked_keys("keys", keys))
        for name, frames in datasets.items()
    }
    locate(path).write_bytes(json.dumps(content, indent=2).encode() + b"\n")


def _describe_dataset(frames: Frames, keys: Sequence[str]) -> dict[str, object]:
    """Return one dataset's entry in the file."""
    table, normalizers = table_and_normalizers(frames)
    entry: dict[str, object] = {}
    for key in keys:
        if key == "proprio" and key not in table.keys:
            zeros = np.zeros_like(frames.statistics("action")["mean"])
            statistics = dict.fromkeys(STATISTIC_NAMES, zeros)
        else:
            statistics = frames.statistics(key)
        if key in normalizers:
            in_use = normalizers[key].statistics
            assert in_use is not None
            # A normalizer's may have fewer axes than the values, and all must have one shape.
            shape = in_use["mask"].shape
            statistics = {name: array for name, array in statistics.items() if array.shape == shape}
            statistics.update(in_use)
        entry[key] = {name: array.tolist() for name, array in statistics.items()}
    entry["num_transitions"] = int(table.bounds[-1])
    entry["num_trajectories"] = frames.num_episodes
    return entry


def _read_json(path: Path) -> object:
    location = locate(path).found()
    if location is None:
        raise MissingDataError(f"{path} is not a file. Name the JSON file of the statistics.")
    if location.pinned().size > _MAX_BYTES:
        raise _invalid_file(path, f"more than {_MAX_BYTES >> 20} MB")
    try:
        return json.loads(location.read_bytes())
    except (ValueError, RecursionError) as error:
        raise _invalid_file(path, f"something that is not JSON in UTF-8 ({error})") from None


def _child_objects(node: object) -> dict[str, dict[str, object]]:
    """Return those members of a JSON object that are objects too. Anything else has none."""
    if not isinstance(node, dict):
        return {}
    return {name: child for name, child in node.items() if isinstance(child, dict)}


def _find_statistics(node: object) -> dict[str, dict[str, object]]:
    """Return those members of a JSON object that are the statistics of one key."""
    known_names = {*STATISTIC_NAMES, *_OCTO_NAMES}
    return {
        key: child
        for key, child in _child_objects(node).items()
        if any(not isinstance(child[name], dict) for name in known_names & child.keys())
    }


def _choose_dataset(
    path: Path, content: object, dataset: str | None
) -> dict[str, dict[str, object]]:
    """Return the statistics of the named dataset in a file, or else of its only one."""
    datasets = {}
    for name, child in _child_objects(content).items():
        if by_key := _find_statistics(child):
            datasets[name] = by_key
    if not datasets:
        raise _invalid_file(path, 'no key that has a "mean", a "min" or a "q01"')
    if dataset is None and len(datasets) == 1:
        (dataset,) = datasets
    if dataset not in datasets:
        raise ArgumentError(f"{path} has the datasets {list(datasets)}: name one, not {dataset!r}")
    return datasets[dataset]


def _parse_statistics(path: Path, key: str, stored: dict[str, object]) -> dict[str, Array]:
    statistics = {}
    for stored_name, values in stored.items():
        name = _OCTO_NAMES.get(stored_name, stored_name)
        if name not in (*STATISTIC_NAMES, "mask") or values is None:
            continue
        array = _parse_array(values, is_mask=name == "mask")
        if array is None:
            raise _invalid_file(path, f"{str(values)[:60]} as the {stored_name} of {key!r}")
        statistics[name] = array
    return statistics


def _parse_array(values: object, is_mask: bool) -> Array | None:
    """Return JSON's lists as float64, or as bools for a mask. Return None if they are invalid."""
    try:
        array = np.array(values)
    except ValueError:  # The lists differ in length.
        return None
    if array.dtype.kind not in "bif":
        return None
    if not is_mask:
        return array.astype(np.float64)
    if not np.isin(array, (0, 1)).all():
        return None
    return array.astype(bool)


def _invalid_file(path: Path, found: str) -> InputError:
    return InputError(
        f"{path}: expected lists of numbers as in OpenVLA's dataset_statistics.json, found "
        f"{found}. Copy the file from the checkpoint again, or write it with write_statistics()."
    )
