"""Noticing a change to a recipe that its dataset would miss, as in progressive resizing."""

from __future__ import annotations

import functools
import uuid
import weakref
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen

from tfbridge.errors import ArgumentError

Snapshot = Callable[[], object]  # Gives a value that can be compared with an earlier one.

_watches_by_name: weakref.WeakValueDictionary[str, ChangeWatch] = weakref.WeakValueDictionary()


def _nothing() -> None:
    return None


class ChangeWatch:
    """Compares objects that the user can still edit with what a dataset has read from them.

    Args:
        transforms: describes the user's transforms, which must never change.
        settings: gives the values that may change between passes, though persistent workers
            would not see that.
        name: identifies the original, in a worker's copy.
    """

    def __init__(
        self, transforms: Snapshot = _nothing, settings: Snapshot = _nothing, name: str = ""
    ) -> None:
        self._transforms = transforms
        self._settings = settings
        self._transforms_at_start = transforms()
        self._name = name or uuid.uuid4().hex
        _watches_by_name[self._name] = self

    def require_unchanged(self) -> None:
        """Raise if the transforms would now give other images."""
        if self._transforms() != self._transforms_at_start:
            raise ArgumentError(
                "the transform was edited after the dataset was created, and the dataset would go "
                "on using the old one. Create the dataset and its recipe again after each edit. To "
                "make a second transform from this one, edit a copy.deepcopy() of it."
            )

    def check_for_parent(self) -> Callable[[], None]:
        """Return the check that a worker sends to its parent, whose objects the user can edit."""
        return functools.partial(_check_original, self._name, self._settings())

    def __reduce__(self) -> tuple[object, ...]:
        """Check now, and leave the transforms out: nobody can edit those of a copy."""
        self.require_unchanged()
        is_for_worker = get_spawning_popen() is not None
        return ChangeWatch, (_nothing, self._settings, self._name if is_for_worker else "")


def _check_original(name: str, settings_in_worker: object) -> None:
    watch = _watches_by_name.get(name)
    if watch is None:
        return
    watch.require_unchanged()
    if watch._settings() != settings_in_worker:
        raise ArgumentError(
            "the recipe was changed after the DataLoader had started its workers, which keep the "
            "old one. Create the DataLoader again, or drop persistent_workers."
        )
