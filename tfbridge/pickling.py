"""Keeping users' pickles independent of where a class is defined."""

from __future__ import annotations

from typing import TypeVar

from tfbridge.errors import ArgumentError

Definition = TypeVar("Definition")


def pickled_publicly(definition: Definition) -> Definition:
    """Make pickles name a class or function as `tfbridge.X`, so that its module is free to move.

    `tfbridge/__init__.py` must list the name.
    """
    definition.__module__ = "tfbridge"
    return definition


def require_known_version(kind: str, version: int, newest: int) -> None:
    """Raise if a pickle of this kind of object has a version that only a later release knows."""
    if version > newest:
        raise ArgumentError(f"this {kind} was saved by a later tfbridge. Upgrade to open it.")
