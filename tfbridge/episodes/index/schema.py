"""How the frame index holds each feature of an RLDS dataset. Stored indexes rest on these rules."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tfbridge.errors import ArgumentError
from tfbridge.features.fields import Leaf
from tfbridge.tfds.features import Item, Opaque, Repeated
from tfbridge.tfds.info import Shape
from tfbridge.tfds.leaves import Encoded, Level, Listed

STEPS = "steps"
SMALL_BYTES = 1024  # Larger values stay in the shard.

# A value's place and CRC-32C. `at` counts from the start of the record's payload or, with the bit
# IN_HEAP, from that of the episode's small values in the index.
CELL = np.dtype([("at", "<u4"), ("size", "<u4"), ("crc", "<u4")])
IN_HEAP = 1 << 31

NUMBERS = "numbers"  # Held as they are. The other kinds have a cell for each value:
TEXT = "text"  # One string.
ENCODED = "encoded"  # An image, or a tensor's raw or compressed bytes.
PACKED = "packed"  # A stretch of the record's list of floats or varints.
ARRAY = "array"  # Strings, or numbers whose shape varies, as `values.packed_array` writes them.


class IndexColumn(NamedTuple):
    """A feature, with a value for each step or for each episode. `item` describes one value."""

    key: str
    kind: str
    item: Item
    leaf: Leaf

    @property
    def is_of_steps(self) -> bool:
        return self.key.startswith(f"{STEPS}/")

    @property
    def held(self) -> np.dtype[Any]:
        """The type of one entry in the index."""
        if self.kind != NUMBERS:
            return CELL
        is_narrow = self.item.dtype == "float64" and self.item.encoding == "none"  # As TFDS stores.
        dtype = np.dtype("float32" if is_narrow else self.item.dtype).newbyteorder("<")
        return np.dtype((dtype, self.item.shape))


def has_steps(features: Any) -> bool:
    steps = features.get(STEPS) if isinstance(features, dict) else None
    return isinstance(steps, Repeated) and isinstance(steps.feature, dict)


def columns_of(name: str, features: Any) -> tuple[list[IndexColumn], dict[str, str]]:
    """A dataset's columns, by key; and what each feature is that cannot be one."""
    if not has_steps(features):
        other = f"the features {list(features)}" if isinstance(features, dict) else "no such list"
        raise ArgumentError(
            f"{name} has no steps: expected a feature {STEPS!r} that lists an episode's steps, as "
            f"RLDS has, found {other}. Read it with TFDSDataset."
        )
    steps = Repeated("Dataset", None, features[STEPS].feature)
    found = dict(_each({**features, STEPS: steps}, (), ()))
    columns = [own for _, own in sorted(found.items()) if isinstance(own, IndexColumn)]
    left_out = {key: own for key, own in found.items() if isinstance(own, str)}
    if not any(column.is_of_steps for column in columns):
        raise ArgumentError(f"{name} has no steps that can be read: {left_out or 'they are empty'}")
    return columns, left_out


def _each(node: Any, path: tuple[str, ...], levels: tuple[Level, ...]) -> Iterator[Any]:
    if isinstance(node, dict):
        for name, child in node.items():
            yield from _each(child, (*path, name), levels)
    elif isinstance(node, Repeated):
        kind = "Dataset" if path == (STEPS,) and not levels else "Sequence"
        yield from _each(node.feature, path, (*levels, (kind, node.length)))
    else:
        key = "/".join(path)
        yield key, node.what if isinstance(node, Opaque) else _column(key, node, levels)


def _column(key: str, item: Item, levels: tuple[Level, ...]) -> IndexColumn | str:
    leaf = (Listed if item.encoding == "none" else Encoded)(key, item, levels)
    lists = [length for kind, length in levels if kind != "Dataset"]
    depth = leaf.form.depth - (len(levels) - len(lists))
    if item.dtype == "bfloat16":
        return "of bfloat16, which NumPy lacks"
    if isinstance(leaf, Listed) and not leaf.can_be_read:
        return f"a tensor whose shape, {item.shape}, its values do not determine"
    if lists and (item.encoding == "image" or depth + leaf.form.has_variable_size > 1):
        return "a list of images" if item.encoding == "image" else "a list of lists"
    whole = item._replace(shape=(*lists, *item.shape))
    return IndexColumn(key, _kind(whole, bool(lists)), whole, leaf)


def _kind(item: Item, is_list: bool) -> str:
    if item.dtype == "bytes":
        return ARRAY if item.shape or item.is_optional else TEXT
    if item.encoding == "image":
        return ENCODED
    is_plain = not (is_list or item.is_optional)
    if None in item.shape:
        is_one_value = is_plain and item.encoding != "none" and item.shape.count(None) == 1
        return ENCODED if is_one_value else ARRAY
    if not is_plain or size_of(item.shape) * np.dtype(item.dtype).itemsize <= SMALL_BYTES:
        return NUMBERS
    return PACKED if item.encoding == "none" else ENCODED


def in_heap(heap: memoryview, at: int, size: int) -> memoryview:
    """The bytes of a cell that points into an episode's heap, or of an empty one."""
    return heap[at & ~IN_HEAP :][:size]


def size_of(shape: Shape) -> int:
    """The number of values in a shape that is known."""
    return math.prod(size or 0 for size in shape)
