"""Importing the user's own transform, which the command line names as `--transform module:name`."""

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
    """A user's transform, list of transforms or `Images`, and the `name` that reports give it.

    In a program that has run `import_line`, it is the value of `expression`.
    """

    name: str
    transform: Any
    expression: str = "transform"
    import_line: str = ""

    def make_recipe(self, image_key: str) -> Images:
        """Return a recipe that transforms the images under this key, with items `(image,)`."""
        from tfbridge.images.augment.recipe import Images, transform_of  # It loads torch.

        transform = self.transform
        if isinstance(transform, Images):
            transform = transform_of(transform)
        return Images(transform, image_key=image_key, label_key=None)

    def recipe_source(self, image_key: str) -> str:
        """Return source code for what `make_recipe` gives, or for the user's own `Images`."""
        from tfbridge.images.augment.recipe import Images

        if isinstance(self.transform, Images):
            return self.expression
        return f"tfbridge.Images({self.expression}, image_key={image_key!r}, label_key=None)"


def resolve_transform(argument: object) -> NamedTransform:
    """Resolve a tool's `transform` argument, which is the transform itself or "module:name".

    The module is imported as by `python -m`, or is a path that ends in .py. If the name is a class,
    or a function that can be called with no arguments, its result is taken.
    """
    if not isinstance(argument, str):
        return NamedTransform("the transform", argument)
    module, _, name = argument.rpartition(":")
    if not (module and name):
        raise ArgumentError(
            f"--transform must be MODULE:NAME, such as train:augment, not {argument!r}"
        )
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
            return NamedTransform(argument, target(), f"{name}()", import_line)
        return NamedTransform(argument, target, name, import_line)
    except (Exception, SystemExit) as error:
        raise ArgumentError(
            f"--transform {argument} failed with {error!r}. Name a module that can be imported "
            f"from {folder}, and a transform in it or a function that returns one."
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
