"""A batch of decoded values in NumPy, and the tree of leaves that says how to make one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tfbridge import moved
from tfbridge.arrays import Array, Bytes, Ints, Mask, object_array
from tfbridge.backends.protocols import Column, Join, StepColumn
from tfbridge.backends.python.joining import join
from tfbridge.errors import FeatureError, RowError
from tfbridge.example.encoded import EncodedImage
from tfbridge.example.specs import Spec
from tfbridge.features.hints import StoredKeys
from tfbridge.records.format.payloads import Payloads

Tree = Any  # A `Leaf`, an `Episode`, or a dict or tuple of trees.
ImageDecoder = Callable[[memoryview, int, str], Array]  # Of data, channels and dtype.


class TensorSpec(NamedTuple):
    """The type of a leaf's values in any record: items of a shape, under `depth` levels of lists.

    `batching` says how rows of unequal length meet: "ragged", "padded" or "stacked" (not at all).
    """

    dtype: str
    shape: tuple[int | None, ...] = ()
    depth: int = 0
    batching: str = "ragged"
    padding: Any = None

    @property
    def has_variable_size(self) -> bool:
        """Whether items may differ in shape, so that each is an array of its own."""
        return None in self.shape


class Field(NamedTuple):
    """All items of a batch, and the lengths of the lists at each level, outermost first.

    Bytes are objects, as NumPy's own strings lose trailing NULs. So are the arrays of a loose form.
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

    Subclasses are frozen dataclasses: their repr tells caches apart.
    """

    key: str
    decodes_images = joins_bytes = False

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

    @abstractmethod
    def read(self, parsed: Parsed) -> Field:
        """Return its field for a batch, or raise `RowError`."""

    @property
    def may_be_absent(self) -> bool:
        """Whether a record without its key is no error, so that a misspelt key would go unseen."""
        return False

    def absence(self, parsed: Parsed, row: int, problem: str) -> RowError:
        """An error about a record that lacks its key, with a hint from the keys that it has."""
        start, end = parsed.payloads.starts[row], parsed.payloads.ends[row]
        hint = StoredKeys.of(parsed.data[start:end]).hint(self.key, self.key in self.lists)
        return self.mismatch(row, (), f"{problem} {hint}")

    def mismatch(self, place: int, levels: Sequence[Ints], problem: str) -> RowError:
        """An error about the item at `place`, below lists of these lengths."""
        return RowError(row_of(place, levels), FeatureError(f"feature {self.key!r}: {problem}"))


@dataclass(frozen=True)
class Episode:
    """A tree node that turns the outermost lists of the leaves in `step` into one list of trees."""

    step: Any


def leaves_of(tree: Any) -> Iterator[Leaf]:
    """Yield the leaves of a tree, which is a leaf, an `Episode`, or a dict or tuple of trees."""
    if isinstance(tree, Leaf):
        yield tree
    else:
        for branch in _branches(tree):
            yield from leaves_of(branch)


def check_episodes(tree: Any, fields: Mapping[Leaf, Field], level: int = 0) -> None:
    """Raise `RowError` where the leaves of an `Episode` differ in their numbers of steps."""
    if isinstance(tree, Episode):
        first, *others = leaves_of(tree)
        *above, steps = fields[first].lengths[: level + 1]
        for leaf in others:
            own = fields[leaf].lengths[level]
            if (own != steps).any():
                at = int((own != steps).argmax())
                problem = f"expected {steps[at]} steps, as {first.key!r} has, found {own[at]}."
                raise leaf.mismatch(at, above, f"{problem} Leave one of them out with features=.")
    for branch in () if isinstance(tree, Leaf) else _branches(tree):
        check_episodes(branch, fields, level + isinstance(tree, Episode))


def _branches(tree: Any) -> Any:
    if isinstance(tree, Episode):
        return [tree.step]
    return tree.values() if isinstance(tree, dict) else tree


def row_of(place: int, levels: Sequence[Ints]) -> int:
    """Return the batch row that holds the item at `place`, below lists of these lengths."""
    for lengths in reversed(levels):
        place = int(np.searchsorted(np.cumsum(lengths), place, "right"))
    return place


moved.keep_old_names(__name__)
