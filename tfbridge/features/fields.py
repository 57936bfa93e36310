"""The types with which a batch of records is decoded into NumPy.

A *leaf* says how to read one value of an example, and a *tree* arranges leaves in the dicts and
tuples that the user will get. Reading a leaf for a batch gives a *field*: all its *items* in one
array, with the lengths of the nested lists that group them. Each depth of nesting is a *level*.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tfbridge import moved
from tfbridge.arrays import Array, Bytes, Ints, Mask, object_array
from tfbridge.backends.protocols import Column, Join, StepColumn
from tfbridge.backends.python.joining import join
from tfbridge.errors import FeatureError, RowError
from tfbridge.example.encoded import EncodedImage
from tfbridge.example.specs import AnySpec, Spec
from tfbridge.features.hints import StoredKeys
from tfbridge.records.format.payloads import Payloads

# A `Leaf`, an `Episode`, or a dict or tuple of trees. Only its builder knows which, at each node.
Tree = Any
ImageDecoder = Callable[[memoryview, int, str], Array]  # Takes the data, channels and dtype.


class TensorSpec(NamedTuple):
    """The type of a leaf's values in any record: items of a shape, under `depth` levels of lists.

    `batching` says how rows of unequal length are batched: "ragged", "padded" with `padding`, or
    "stacked", which does not allow them.
    """

    dtype: str
    shape: tuple[int | None, ...] = ()
    depth: int = 0
    batching: str = "ragged"
    padding: Any = None  # The user's own value.

    @property
    def has_variable_size(self) -> bool:
        """Whether items may differ in shape, so that each is an array of its own."""
        return None in self.shape


class Field(NamedTuple):
    """All items of a batch, and the lengths of the lists at each level, outermost first.

    Bytes are objects, as NumPy's own strings lose trailing NULs. So are items of variable size.
    """

    values: Array
    lengths: tuple[Ints, ...] = ()
    data: Any = None  # Where bytes were not copied: the buffer of which `values` are spans.


class ImageCodecs(NamedTuple):
    """A backend's image decoders. A dataset passes them in, as the core does not import them."""

    decode: ImageDecoder
    decode_as: Callable[[memoryview, EncodedImage], Array]
    # Decodes the PNG in each span into an array of images, and returns which it could.
    decode_pngs: Callable[[memoryview, Ints, Bytes], Mask] | None = None


class Parsed(NamedTuple):
    """What leaves read from: a batch's payloads, and their columns, whose bytes are in `data`."""

    payloads: Payloads
    data: memoryview  # The buffer of `payloads`.
    columns: Mapping[str, Column]
    lists: Mapping[str, StepColumn]
    join: Join = join
    codecs: ImageCodecs | None = None

    @property
    def image_codecs(self) -> ImageCodecs:
        """The `codecs`, for a leaf that needs them."""
        assert self.codecs is not None, "a tree that decodes images is parsed with codecs"
        return self.codecs

    def values(self, column: Column) -> Array:
        """Return a column's values, with bytes copied out of `data` into an array of objects."""
        if column.dtype != "bytes":
            return column.values
        return object_array([bytes(self.data[start:end]) for start, end in column.values.tolist()])


class Leaf(ABC):
    """One value of an example, and how to read it for a whole batch.

    Subclasses are frozen dataclasses: their repr tells caches apart. Users' pickles name them and
    their fields.
    """

    key: str
    decodes_images = False  # Whether `read` needs `Parsed.codecs`.
    joins_bytes = False  # Whether `read` calls `Parsed.join`.

    @property
    @abstractmethod
    def form(self) -> TensorSpec:
        """The dtype, shape and nesting of its values."""

    @property
    def specs(self) -> Mapping[str, Spec]:
        """The stored features that it reads."""
        return {}

    @property
    def lists(self) -> Mapping[str, str]:
        """The feature lists that it reads, and their dtypes."""
        return {}

    @property
    def feature_specs(self) -> Mapping[str, AnySpec]:
        """The entries of a `features=` that read what it reads."""
        return self.specs

    @abstractmethod
    def read(self, parsed: Parsed) -> Field:
        """Return its field for a batch, or raise `RowError`."""

    @property
    def may_be_absent(self) -> bool:
        """Whether a record without its key is no error, so that a misspelt key would go unseen."""
        return False

    def missing_key_error(self, parsed: Parsed, row: int, problem: str) -> RowError:
        """Return the error for a record that lacks the key, with a hint from those that it has."""
        return self.mismatch(row, (), f"{problem} {self.missing_key_hint(parsed, row)}")

    def missing_key_hint(self, parsed: Parsed, row: int) -> str:
        """Return a sentence about the keys that a record has, in place of this leaf's."""
        record = row % len(parsed.payloads.starts)  # A `LeafGroup` has rows for each of its keys.
        start = parsed.payloads.starts[record]
        end = parsed.payloads.ends[record]
        stored_keys = StoredKeys.of(parsed.data[start:end])
        return stored_keys.hint(self.key, is_list=self.key in self.lists)

    def mismatch(self, place: int, levels: Sequence[Ints], problem: str) -> RowError:
        """Return the error for the item at the index `place`, below lists of these lengths."""
        return RowError(row_of(place, levels), FeatureError(f"feature {self.key!r}: {problem}"))


@dataclass(frozen=True)
class Episode:
    """A tree node that turns the outermost lists of the leaves in `step` into one list of trees."""

    step: Tree


def leaves_of(tree: Tree) -> Iterator[Leaf]:
    """Yield the leaves of a tree, which is a leaf, an `Episode`, or a dict or tuple of trees."""
    if isinstance(tree, Leaf):
        yield tree
    else:
        for branch in _branches(tree):
            yield from leaves_of(branch)


def has_episodes(tree: Tree) -> bool:
    """Return whether a tree has an `Episode` node."""
    if isinstance(tree, Leaf):
        return False
    return isinstance(tree, Episode) or any(map(has_episodes, _branches(tree)))


def check_episodes(tree: Tree, fields: Mapping[Leaf, Field], level: int = 0) -> None:
    """Raise `RowError` where the leaves of an `Episode` differ in their numbers of steps.

    `level` is the number of `Episode` nodes above `tree`.
    """
    if isinstance(tree, Leaf):
        return
    if isinstance(tree, Episode):
        _check_step_counts(tree, fields, level)
        level += 1
    for branch in _branches(tree):
        check_episodes(branch, fields, level)


def _check_step_counts(episode: Episode, fields: Mapping[Leaf, Field], level: int) -> None:
    first, *others = leaves_of(episode)
    *outer_levels, expected = fields[first].lengths[: level + 1]
    for leaf in others:
        found = fields[leaf].lengths[level]
        is_wrong = found != expected
        if is_wrong.any():
            index = int(is_wrong.argmax())
            raise leaf.mismatch(
                index,
                outer_levels,
                f"expected {expected[index]} steps, as {first.key!r} has, found {found[index]}. "
                "Leave one of them out with features=.",
            )


def _branches(tree: Episode | dict[str, Tree] | tuple[Tree, ...]) -> Iterable[Tree]:
    if isinstance(tree, Episode):
        return [tree.step]
    if isinstance(tree, dict):
        return tree.values()
    return tree


def row_of(place: int, levels: Sequence[Ints]) -> int:
    """Return the batch row of the item at the index `place`, below lists of these lengths."""
    for lengths in reversed(levels):
        place = int(np.searchsorted(np.cumsum(lengths), place, "right"))
    return place


moved.keep_old_names(__name__)
