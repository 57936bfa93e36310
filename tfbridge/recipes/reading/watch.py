"""Noticing a change to a transform that a dataset would miss, as in progressive resizing."""

from __future__ import annotations

import functools
import uuid
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any

from tfbridge.errors import ArgumentError
from tfbridge.recipes.reading.view import encoding_of, read_view

_watches: weakref.WeakValueDictionary[str, TransformWatch] = weakref.WeakValueDictionary()


class TransformWatch:
    """The user's own transform objects, and what they said when this was created.

    `assignable` gives the values that may change between passes, but not for persistent workers.
    """

    def __init__(
        self,
        transforms: Sequence[Any],
        assignable: Callable[[], object] = tuple,
        name: str | None = None,
    ) -> None:
        self._transforms = transforms
        self._assignable = assignable
        self._readings = self._read()
        self._name = name or uuid.uuid4().hex  # A worker's copy has that of the original.
        _watches[self._name] = self

    def require_unchanged(self) -> None:
        """Raise if the transforms would now give other images."""
        if self._read() != self._readings:
            raise ArgumentError(
                "the transform was edited after the dataset was created, and the dataset would go "
                "on using the old one. Create the dataset and its recipe again after each edit. To "
                "make a second transform from this one, edit a copy.deepcopy() of it."
            )

    def check_for_original(self) -> Callable[[], None]:
        """Return the check that a worker sends to its parent, whose objects the user can edit."""
        return functools.partial(_check_original, self._name, self._assignable())

    def __reduce__(self) -> tuple[Any, ...]:
        """Check now, and leave the transforms out: nobody can edit those of a copy."""
        self.require_unchanged()
        return TransformWatch, ((), self._assignable, self._name if get_spawning_popen() else None)

    def _read(self) -> list[Any]:
        readings = []
        for view in map(read_view, self._transforms):
            tables = encoding_of(view.tables(None), True).tables.tobytes()
            readings.append((view.code, tables, [id(step) for step in view.python_steps]))
        return readings


def _check_original(name: str, assigned_in_worker: object) -> None:
    if (watch := _watches.get(name)) is None:
        return
    watch.require_unchanged()
    if watch._assignable() != assigned_in_worker:
        raise ArgumentError(
            "the recipe was changed after the DataLoader had started its workers, which keep the "
            "old one. Create the DataLoader again, or drop persistent_workers."
        )
