"""How the frame index holds each feature of an RLDS dataset. Stored indexes rest on these rules.

Each feature is a column, with an entry for each step or for each episode. An entry is either a few
numbers, or a cell, which points to the value's bytes. Those are in the shard if the value is large,
and otherwise in the episode's heap, a block of bytes that the index holds too.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tfbridge.errors import ArgumentError
from tfbridge.features.fields import Leaf
from tfbridge.tfds.features import STEPS, Item, Opaque, Repeated
from tfbridge.tfds.info import Shape
from tfbridge.tfds.leaves import Encoded, Level, Listed

SMALL_BYTES = 1024  # Larger values stay in the shard.

# The offset counts from the start of the record's payload or, if it has the bit IN_HEAP, from that
# of the episode's heap. The checksum is CRC-32C.
CELL = np.dtype([("offset", "<u4"), ("size", "<u4"), ("crc", "<u4")])
IN_HEAP = 1 << 31

# The kinds of column.
NUMBERS = "numbers"  # Held as they are. The other kinds have a cell for each value:
TEXT = "text"  # One string.
ENCODED = "encoded"  # An image, or a tensor's raw or compressed bytes.
PACKED = "packed"  # A part of the record's packed list of floats or varints.
ARRAY = "array"  # Strings, or numbers whose shape varies, as `values.pack_array` writes them.


class IndexColumn(NamedTuple):
    """A feature, with a value for each step or for each episode.

    Attributes:
        key: its path in the record, such as "steps/action".
        kind: how the index holds it.
        item: the type of one value.
        leaf: what parses it from a record.
    """

    key: str
    kind: str
    item: Item
    leaf: Leaf

    @property
    def is_per_step(self) -> bool:
        """Whether it has a value for each step, and not one for the whole episode."""
        return self.key.startswith(f"{STEPS}/")

    @property
    def entry_dtype(self) -> np.dtype[Any]:
        """The type of one entry in the index. For numbers, it includes their shape."""
        if self.kind != NUMBERS:
            return CELL
        dtype = self.item.dtype
        if dtype == "float64" and self.item.encoding == "none":
            dtype = "float32"  # That is all that TFDS stores of it.
        return np.dtype((np.dtype(dtype).newbyteorder("<"), self.item.shape))


def index_columns(name: str, features: Any) -> tuple[list[IndexColumn], dict[str, str]]:
    """Return the columns of the dataset `name`, sorted by key, and the features that are left out.

    The second result says, by key, what each such feature is that no column can hold.
    """
    if not _has_steps(features):
        found = "no such list"
        if isinstance(features, dict):
            found = f"the features {list(features)}"
        raise ArgumentError(
            f"{name} has no steps: expected a feature {STEPS!r} that lists an episode's steps, as "
            f"RLDS has, found {found}. Read it with TFDSDataset."
        )
    tree = {**features, STEPS: Repeated("Dataset", None, features[STEPS].feature)}
    by_key = dict(_walk_features(tree, (), ()))
    columns = [column for column in by_key.values() if isinstance(column, IndexColumn)]
    columns.sort(key=lambda column: column.key)
    left_out = {key: what for key, what in by_key.items() if isinstance(what, str)}
    if not any(column.is_per_step for column in columns):
        raise ArgumentError(f"{name} has no steps that can be read: {left_out or 'they are empty'}")
    return columns, left_out


def _has_steps(features: object) -> bool:
    if not isinstance(features, dict):
        return False
    steps = features.get(STEPS)
    return isinstance(steps, Repeated) and isinstance(steps.feature, dict)


def _walk_features(
    node: Any, path: tuple[str, ...], levels: tuple[Level, ...]
) -> Iterator[tuple[str, IndexColumn | str]]:
    """Yield the key of each feature under a node, with its column or else what it is.

    `levels` are the lists that the node is inside. Only that of the steps counts as a "Dataset".
    """
    if isinstance(node, dict):
        for name, child in node.items():
            yield from _walk_features(child, (*path, name), levels)
    elif isinstance(node, Repeated):
        kind = "Dataset" if path == (STEPS,) and not levels else "Sequence"
        yield from _walk_features(node.feature, path, (*levels, (kind, node.length)))
    elif isinstance(node, Opaque):
        yield "/".join(path), node.what
    else:
        key = "/".join(path)
        yield key, _make_column(key, node, levels)


def _make_column(key: str, item: Item, levels: tuple[Level, ...]) -> IndexColumn | str:
    """Return a feature's column or, if it cannot have one, what it is, for an error message."""
    leaf_class = Listed if item.encoding == "none" else Encoded
    leaf = leaf_class(key, item, levels)
    list_lengths = [length for kind, length in levels if kind != "Dataset"]
    if item.dtype == "bfloat16":
        return "of bfloat16, which NumPy lacks"
    if isinstance(leaf, Listed) and not leaf.can_be_read:
        return f"a tensor whose shape, {item.shape}, its values do not determine"
    if list_lengths:
        if item.encoding == "image":
            return "a list of images"
        depth_in_step = leaf.form.depth - (len(levels) - len(list_lengths))
        if leaf.form.has_variable_size:
            depth_in_step += 1
        if depth_in_step > 1:
            return "a list of lists"
    value = item._replace(shape=(*list_lengths, *item.shape))
    return IndexColumn(key, _choose_kind(value, is_list=bool(list_lengths)), value, leaf)


def _choose_kind(item: Item, is_list: bool) -> str:
    if item.dtype == "bytes":
        return ARRAY if item.shape or item.is_optional else TEXT
    if item.encoding == "image":
        return ENCODED
    is_one_tensor = not (is_list or item.is_optional)
    if None in item.shape:
        if is_one_tensor and item.encoding != "none" and item.shape.count(None) == 1:
            return ENCODED
        return ARRAY
    if not is_one_tensor or num_elements(item.shape) * np.dtype(item.dtype).itemsize <= SMALL_BYTES:
        return NUMBERS
    if item.encoding == "none":
        return PACKED
    return ENCODED


def read_heap(heap: memoryview, offset: int, size: int) -> memoryview:
    """Return the bytes of a cell that points into this heap, or of an empty cell."""
    return heap[offset & ~IN_HEAP :][:size]


def num_elements(shape: Shape) -> int:
    """Return the number of elements in a shape, or 0 if any of its sizes is unknown."""
    return math.prod(size or 0 for size in shape)
