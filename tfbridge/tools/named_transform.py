"""`--transform module:name`: finding the user's own transform from the command line."""

from __future__ import annotations

import functools
import inspect
import os
import pkgutil
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from tfbridge.errors import ArgumentError

if TYPE_CHECKING:
    from tfbridge.images.augment.recipe import Images


class NamedTransform(NamedTuple):
    """A transform, a list of them or an `Images`, and what to call it in a report.

    In a program that has run the line `imports`, it is the value of `expression`.
    """

    name: str
    transform: Any
    expression: str = "transform"
    imports: str = ""

    def code(self, image_key: str) -> str:
        """Return the expression for the recipe of `recipe`, or for the user's own `Images`."""
        from tfbridge.images.augment.recipe import Images

        own = f"tfbridge.Images({self.expression}, image_key={image_key!r}, label_key=None)"
        return self.expression if isinstance(self.transform, Images) else own

    def recipe(self, image_key: str) -> Images:
        """Return the recipe whose items are `(image,)`, for the images under this key."""
        from tfbridge.images.augment.recipe import Images, transform_of  # It loads torch.

        is_recipe = isinstance(self.transform, Images)
        transform = transform_of(self.transform) if is_recipe else self.transform
        return Images(transform, image_key=image_key, label_key=None)


def named_transform(given: Any) -> NamedTransform:
    """Return a tool's `transform` argument, which is the thing itself or "module:name".

    The module is imported as by `python -m`, or is a path that ends in .py. If the name is a class,
    or a function that can be called with no arguments, its result is taken.
    """
    if not isinstance(given, str):
        return NamedTransform("the transform", given)
    module, _, name = given.rpartition(":")
    if not (module and name):
        raise ArgumentError(
            f"--transform must be MODULE:NAME, such as train:augment, not {given!r}"
        )
    is_file = module.endswith(".py")
    folder = os.path.dirname(os.path.abspath(module)) if is_file else os.getcwd()
    if folder not in sys.path:  # It stays there for workers, which may import the module again.
        sys.path.insert(0, folder)
    try:
        stem = os.path.basename(module).removesuffix(".py")
        module = stem if is_file else module
        found = pkgutil.resolve_name(f"{module}:{name}")
        imports = f"from {module} import {name.partition('.')[0]}"
        if _makes_transform(found):
            return NamedTransform(given, found(), f"{name}()", imports)
        return NamedTransform(given, found, name, imports)
    except (Exception, SystemExit) as error:
        raise ArgumentError(
            f"--transform {given} failed with {error!r}. Name a module that can be imported from "
            f"{folder}, and a transform in it or a function that returns one."
        ) from error


def _makes_transform(found: Any) -> bool:
    if not (inspect.isroutine(found) or isinstance(found, (type, functools.partial))):
        return False
    try:
        inspect.signature(found).bind()
    except TypeError:
        return False
    return True
