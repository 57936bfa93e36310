"""Importing an object of the user's own, which the command line names as `module:name`."""

from __future__ import annotations

import functools
import inspect
import os
import pkgutil
import sys
from typing import Any, NamedTuple

from tfbridge.errors import ArgumentError


class NamedObject(NamedTuple):
    """A user's object, and the `name` that reports give it.

    In a program that has run `import_line`, it is the value of `expression`.
    """

    name: str
    value: Any
    expression: str
    import_line: str = ""


def resolve_named(argument: object, kind: str, example: str) -> NamedObject:
    """Resolve a tool's argument, which is the object itself or "module:name".

    The module is imported as by `python -m`, or is a path that ends in .py. If the name is a class,
    or a function that can be called with no arguments, its result is taken. `kind` is the name of
    the flag, and `example` a value for it.
    """
    if not isinstance(argument, str):
        return NamedObject(f"the {kind}", argument, kind)
    module, _, name = argument.rpartition(":")
    if not (module and name):
        raise ArgumentError(f"--{kind} must be MODULE:NAME, such as {example}, not {argument!r}")
    if module.endswith(".py"):
        folder = os.path.dirname(os.path.abspath(module))
        module = os.path.basename(module).removesuffix(".py")
    else:
        folder = os.getcwd()
    if folder not in sys.path:  # It stays there for workers, which may import the module again.
        sys.path.insert(0, folder)

    import_line = f"from {module} import {name.partition('.')[0]}"
    try:
        target = pkgutil.resolve_name(f"{module}:{name}")
        if _is_factory(target):
            return NamedObject(argument, target(), f"{name}()", import_line)
        return NamedObject(argument, target, name, import_line)
    except (Exception, SystemExit) as error:
        raise ArgumentError(
            f"--{kind} {argument} failed with {error!r}. Name a module that can be imported "
            f"from {folder}, and a {kind} in it or a function that returns one."
        ) from error


def _is_factory(target: object) -> bool:
    """Return whether this is a class or function that can be called with no arguments."""
    if not (inspect.isroutine(target) or isinstance(target, (type, functools.partial))):
        return False
    try:
        inspect.signature(target).bind()
    except TypeError:
        return False
    return True
