"""Recipes, and how a dataset gets a decoder from one."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tfbridge.backends.selection import Backend
from tfbridge.errors import NotAnExample, RowError, WrongDtype
from tfbridge.features.fields import Leaf
from tfbridge.fixed_arguments import FixedArguments
from tfbridge.pipeline.protocols import Decoder
from tfbridge.pipeline.stages import Stage
from tfbridge.pipeline.watch import ChangeWatch
from tfbridge.records.format.payloads import Payloads
from tfbridge.records.sources.catalog import Catalog


class Recipe(FixedArguments):
    """A description of how to make samples from records, which users construct and pickle.

    A recipe does no work itself. Each kind registers a function with `build_decoding`.
    """

    # Datasets that earlier versions pickled ask their recipe for these methods as they open.
    _completed = _assignable_values = None


class DeclaredFeatures(NamedTuple):
    """The features that a dataset's metadata declares, as that of TFDS does."""

    image_keys: Sequence[str]
    label_keys: Sequence[str]
    num_classes: Mapping[str, int | None]  # By label key.
    video_keys: Sequence[str]
    # By key: the order of a box's four numbers, and whether they are fractions.
    box_formats: Mapping[str, tuple[str, bool]]


class RecipeContext(NamedTuple):
    """What a recipe may know about the dataset that it is given to."""

    open_catalog: Callable[[], Catalog]  # The first call may scan the files.
    backend: Backend
    declared: DeclaredFeatures | None = None


class Decoding(NamedTuple):
    """How a dataset's records become samples.

    Attributes:
        decoder: makes the samples.
        stages: complete them.
        watches: the checks to make before each pass.
        named_leaves: those whose keys the user has named, and so may have misspelt.
    """

    decoder: Decoder[Payloads]
    stages: tuple[Stage, ...] = ()
    watches: tuple[ChangeWatch, ...] = ()
    named_leaves: Sequence[Leaf] = ()


@functools.singledispatch
def build_decoding(recipe: Recipe, context: RecipeContext) -> Decoding:
    """Build the parts that carry out a recipe for one dataset.

    This is a function, because a method would be part of every recipe's public interface.
    """
    raise TypeError(f"{type(recipe).__name__} has registered no decoding")


@contextlib.contextmanager
def advice_for_recipe(if_wrong_dtype: str) -> Iterator[None]:
    """Give the parser's errors advice that suits a recipe. The usual one is about `features=`."""
    try:
        yield
    except RowError as failure:
        if isinstance(failure.error, WrongDtype):
            failure.error.set_advice(if_wrong_dtype)
        elif isinstance(failure.error, NotAnExample):
            failure.error.set_advice("read them with read_records().")
        raise
