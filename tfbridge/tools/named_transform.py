"""Importing the user's own transform, which the command line names as `--transform module:name`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from tfbridge.tools.named_objects import resolve_named

if TYPE_CHECKING:
    from tfbridge.images.augment.recipe import Images
    from tfbridge.images.clips.recipe import Clips


class NamedTransform(NamedTuple):
    """A user's transform, list of transforms or recipe, and the `name` that reports give it.

    In a program that has run `import_line`, it is the value of `expression`.
    """

    name: str
    transform: Any
    expression: str = "transform"
    import_line: str = ""

    def make_recipe(self, image_key: str) -> Images | Clips:
        """Return a recipe that transforms the images under this key, without their labels.

        One for targets or for clips is returned as it is, since its steps may need those.
        """
        from tfbridge.images.augment.recipe import Images, targets_of  # It loads torch.
        from tfbridge.images.augment.transform_recipe import transform_of
        from tfbridge.images.clips.recipe import Clips

        transform = self.transform
        if isinstance(transform, Clips):
            return transform
        if isinstance(transform, Images):
            if targets_of(transform):
                return transform
            transform = transform_of(transform)
        return Images(transform, image_key=image_key, label_key=None)

    def recipe_source(self, image_key: str) -> str:
        """Return source code for what `make_recipe` gives, or for the user's own recipe."""
        from tfbridge.images.augment.transform_recipe import TransformRecipe

        if isinstance(self.transform, TransformRecipe):
            return self.expression
        return f"tfbridge.Images({self.expression}, image_key={image_key!r}, label_key=None)"


def resolve_transform(argument: object) -> NamedTransform:
    """Resolve a tool's `transform` argument, which is the transform itself or "module:name"."""
    return NamedTransform(*resolve_named(argument, "transform", example="train:augment"))
