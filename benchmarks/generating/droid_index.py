"""Write the frame index of a dataset with DROID's features, whose shards are sparse files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from generating.robots import (
    Feature,
    dict_feature,
    image_feature,
    tensor_feature,
    text_feature,
    write_metadata,
)
from tfbridge.backends.selection import Backend
from tfbridge.episodes.index.codec import FrameIndexes
from tfbridge.episodes.index.file_format import FrameIndex, IndexHeader
from tfbridge.episodes.index.schema import CELL, IN_HEAP, NUMBERS, TEXT, index_columns
from tfbridge.records.format.framing import OVERHEAD, header_for
from tfbridge.records.format.shard import Shard
from tfbridge.sidecars.store import sidecar_directories
from tfbridge.storage.discovery import locate
from tfbridge.tfds.features import read_features
from tfbridge.tfds.info import read_info

NUM_SHARDS = 2048
EPISODES_PER_SHARD = 37
STEPS = 357
IMAGE_BYTES = 20_000
CAMERAS = ("exterior_image_1_left", "exterior_image_2_left", "wrist_image_left")
INSTRUCTION = b"put the marker in the cup"
RECORD_BYTES = len(CAMERAS) * IMAGE_BYTES * STEPS


def write_droid_index(directory: Path, index_dir: Path, num_shards: int) -> None:
    """Write the metadata and sparse shards to `directory`, and their indexes to `index_dir`."""
    paths = write_metadata(directory, [EPISODES_PER_SHARD] * num_shards, _step_feature())
    features = read_features(read_info(locate(directory)))
    columns = index_columns("robot", features)[0]
    store = FrameIndexes(columns, Backend("python"), sidecar_directories(index_dir)).store
    index = _make_shard_index(columns)
    for path in paths:
        path.write_bytes(header_for(RECORD_BYTES - OVERHEAD))
        os.truncate(path, EPISODES_PER_SHARD * RECORD_BYTES)
        store.save([Shard.at(str(path))], lambda _: index)


def _step_feature() -> Feature:
    positions = {}
    velocities = {}
    for part, size in {"cartesian": 6, "gripper": 1, "joint": 7}.items():
        positions[f"{part}_position"] = tensor_feature("float64", size)
        velocities[f"{part}_velocity"] = tensor_feature("float64", size)
    return dict_feature(
        action=tensor_feature("float64", 7),
        action_dict=dict_feature(**positions, **velocities),
        observation=dict_feature(**positions, **dict.fromkeys(CAMERAS, image_feature(180, 320))),
        reward=tensor_feature("float32"),
        discount=tensor_feature("float32"),
        is_first=tensor_feature("bool"),
        is_last=tensor_feature("bool"),
        is_terminal=tensor_feature("bool"),
        language_instruction=text_feature(),
        language_instruction_2=text_feature(),
        language_instruction_3=text_feature(),
    )


def _make_shard_index(columns: Sequence[Any]) -> FrameIndex:
    rng = np.random.default_rng(0)
    entries = {}
    for column in columns:
        num_rows = EPISODES_PER_SHARD
        if column.is_per_step:
            num_rows *= STEPS
        values = np.zeros(num_rows, column.entry_dtype)
        if column.kind == NUMBERS:
            values[...] = rng.normal(size=values.shape)
        elif column.kind == TEXT:
            values[...] = np.array((IN_HEAP, len(INSTRUCTION), 0), CELL)
        else:
            values[...] = np.array((0, IMAGE_BYTES, 0), CELL)
        entries[column.key] = values
    bounds = np.arange(EPISODES_PER_SHARD + 1)
    lengths = np.full(EPISODES_PER_SHARD, STEPS)
    head = IndexHeader(bounds * RECORD_BYTES, lengths, bounds * len(INSTRUCTION))
    return FrameIndex(head, entries, np.frombuffer(INSTRUCTION * EPISODES_PER_SHARD, np.uint8))
