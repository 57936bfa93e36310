"""Refusing assignments such as `dataset.shuffle = True`, which would silently have no effect."""

from __future__ import annotations

import functools
import inspect
import sys

from tfbridge.errors import ArgumentError

# Attributes that programs often assign on other libraries' datasets and loaders.
_COMMONLY_ASSIGNED = (
    "transform",
    "transforms",
    "target_transform",
    "epoch",
    "batch_size",
    "shuffle",
    "seed",
    "collate_fn",
    "drop_last",
    "pin_memory",
)


class FixedArgumentError(ArgumentError, AttributeError):
    """An attribute was assigned that nothing would read."""


class FixedArguments:
    """A base for classes whose constructor arguments cannot be assigned as attributes later.

    Any other attribute can be. So can these inside `__init__`, where a subclass may store them.
    """

    def __setattr__(self, name: str, value: object) -> None:
        is_fixed = name[0] != "_" and name in _fixed_names(type(self))  # type: ignore[arg-type]
        if is_fixed and not _is_under_construction(self):
            class_name = type(self).__name__
            if name == "epoch":
                advice = "Call set_epoch."
            else:
                advice = f"Create a new {class_name}, with the arguments that you want."
            raise FixedArgumentError(
                f"assigning to {class_name}.{name} would have no effect. {advice}"
            )
        super().__setattr__(name, value)


@functools.cache
def _fixed_names(cls: type) -> frozenset[str]:
    """Return the attributes that cannot be assigned on instances of a class."""
    names = set(_COMMONLY_ASSIGNED)
    for base in cls.__mro__:
        package = base.__module__.partition(".")[0]
        if package == "tfbridge" and "__init__" in vars(base):
            names.update(inspect.signature(vars(base)["__init__"]).parameters)
    # A property decides for itself whether it can be assigned.
    return frozenset(name for name in names if not isinstance(getattr(cls, name, None), property))


def _is_under_construction(instance: object) -> bool:
    """Return whether the assignment is made in the instance's `__init__`."""
    assigner = sys._getframe(2)  # The caller of `__setattr__`.
    return assigner.f_code.co_name == "__init__" and assigner.f_locals.get("self") is instance
