"""Finding the random generators that a user's function holds, as albumentations' transforms do."""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import random
import site
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any, Union

import numpy as np
import torch
from torch.utils.data import DataLoader

Generator = Union[random.Random, np.random.RandomState, np.random.BitGenerator, torch.Generator]

_GENERATORS = random.Random, np.random.RandomState, np.random.BitGenerator, torch.Generator
_GLOBAL_METHODS: tuple[Any, ...] = random.random, np.random.rand
_GLOBAL_GENERATORS = *(method.__self__ for method in _GLOBAL_METHODS), torch.default_generator
# The search stops at these, which hold no generator or lead to the whole program.
_DEAD_ENDS = (
    *(str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor),
    *(types.ModuleType, logging.Logger, DataLoader, random.SystemRandom),
)
_LIBRARY_FOLDERS = (
    sysconfig.get_path("stdlib"),
    site.getusersitepackages(),
    *site.getsitepackages(),
)
# Their code draws only from the global generators, and there is a great deal of it.
_KNOWN_PACKAGES = "tfbridge", "torch", "torchvision", "timm", "numpy"


def find_generators(function: object) -> list[Generator]:
    """Return the generators that a function can reach, nearest first, without the global ones.

    It follows attributes, containers, closures, default arguments and the globals that code names.
    Of installed code it reads only the function's own package: other libraries may keep generators
    that must not repeat, as tempfile does for its names.
    """
    wrapped = function.func if isinstance(function, functools.partial) else function
    package = _package_of(wrapped)
    # It holds each object, so that no other can take its id.
    seen: dict[int, object] = {id(generator): generator for generator in _GLOBAL_GENERATORS}
    found: list[Generator] = []
    pending = collections.deque([function])
    while pending:
        value = pending.popleft()
        if id(value) in seen or issubclass(type(value), _DEAD_ENDS):
            continue
        seen[id(value)] = value
        if issubclass(type(value), _GENERATORS):
            found.append(value)  # type: ignore[arg-type]
        else:
            pending.extend(_referents(value, package))
    return found


def _referents(value: Any, package: str) -> Iterator[object]:
    """Yield what an object holds. Nothing here runs the object's own code."""
    kind = type(value)
    if issubclass(kind, np.random.Generator):
        yield value.bit_generator
    elif issubclass(kind, dict):
        yield from _items_to_search(dict.values(value))
    elif issubclass(kind, (list, tuple)):
        yield from _items_to_search(value)
    elif issubclass(kind, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif issubclass(kind, types.MethodType):
        yield from (value.__self__, value.__func__)
    elif issubclass(kind, types.BuiltinMethodType):
        yield value.__self__
    elif issubclass(kind, (staticmethod, classmethod)):
        yield value.__func__
    elif issubclass(kind, property):
        yield value.fget
    elif issubclass(kind, types.FunctionType):
        yield from _named_by(value, package)
    elif issubclass(kind, type):
        for base in value.__mro__:
            if _is_users(base.__module__, package):
                yield from vars(base).values()
        return
    yield from _attributes(value)
    yield kind


def _items_to_search(items: Iterable[object]) -> Iterable[object]:
    """Return the items, or none if all are dead ends, as those of a large vocabulary are."""
    items = list(items)
    return () if all(issubclass(kind, _DEAD_ENDS) for kind in set(map(type, items))) else items


def _attributes(value: object) -> Iterator[object]:
    with contextlib.suppress(AttributeError):
        yield object.__getattribute__(value, "__dict__")
    for base in type(value).__mro__:
        if "__slots__" not in vars(base):
            continue
        for member in vars(base).values():
            if isinstance(member, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # The slot is empty.
                    yield member.__get__(value)


def _named_by(function: types.FunctionType, package: str) -> Iterator[object]:
    """Yield a function's closure and defaults, and the globals that it names."""
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The cell is empty.
            yield cell.cell_contents
    yield from (function.__defaults__, function.__kwdefaults__)
    if not _is_users(function.__globals__.get("__name__"), package):
        return
    names = list(_names_in(function.__code__))
    namespaces = [function.__globals__]
    for namespace in namespaces:  # It grows, to follow a name such as `config.generator`.
        for value in (namespace[name] for name in names if name in namespace):
            if not issubclass(type(value), types.ModuleType):
                yield value
            elif _is_users(value.__name__, package) and not _is_among(vars(value), namespaces):
                namespaces.append(vars(value))


def _is_among(namespace: dict[str, Any], namespaces: list[dict[str, Any]]) -> bool:
    return any(other is namespace for other in namespaces)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _package_of(function: object) -> str:
    return str(getattr(function, "__module__", "")).partition(".")[0]


def _is_users(module: object, package: str) -> bool:
    """Return whether a module, given by name, is the user's own or is in this `package`."""
    top = str(module).partition(".")[0]
    if top in _KNOWN_PACKAGES or top in sys.builtin_module_names:
        return False
    path = getattr(sys.modules.get(str(module)), "__file__", None) or ""
    return top == package or not path.startswith(_LIBRARY_FOLDERS)
