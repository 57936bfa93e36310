"""Refusing an assignment to an argument that was read when the object was created."""

from __future__ import annotations

import functools
import inspect
import sys

from tfbridge.errors import ArgumentError

# What programs assign to other libraries' datasets and loaders.
_HABITUAL = (
    *("transform", "transforms", "target_transform", "epoch"),
    *("batch_size", "shuffle", "seed", "collate_fn", "drop_last", "pin_memory"),
)


class FixedArgumentError(ArgumentError, AttributeError):
    """An attribute was assigned that nothing would read."""


class FixedArguments:
    """A base for classes whose constructor arguments cannot be assigned as attributes later.

    Any other attribute can. So can these in a constructor, where a subclass may keep its own.
    """

    def __setattr__(self, name: str, value: object) -> None:
        is_fixed = name[0] != "_" and name in _argument_names(type(self))  # type: ignore[arg-type]
        if is_fixed and not _is_under_construction(self):
            kind = type(self).__name__
            advice = f"Create a new {kind}, with the arguments that you want."
            raise FixedArgumentError(
                f"assigning to {kind}.{name} would have no effect. "
                + ("Call set_epoch." if name == "epoch" else advice)
            )
        super().__setattr__(name, value)


@functools.cache
def _argument_names(kind: type) -> frozenset[str]:
    names = set(_HABITUAL)
    for base in kind.__mro__:
        if base.__module__.partition(".")[0] == "tfbridge" and "__init__" in vars(base):
            names.update(inspect.signature(vars(base)["__init__"]).parameters)
    # A property decides for itself.
    return frozenset(name for name in names if not isinstance(getattr(kind, name, None), property))


def _is_under_construction(instance: object) -> bool:
    assigner = sys._getframe(2)
    return assigner.f_code.co_name == "__init__" and assigner.f_locals.get("self") is instance
