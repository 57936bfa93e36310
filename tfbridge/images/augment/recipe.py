"""`Images`: the recipe that runs the user's own torchvision or timm transform."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tfbridge.errors import ArgumentError
from tfbridge.images.augment.decoder import ImagesDecoder, image_leaves
from tfbridge.images.augment.transform_recipe import TransformRecipe, checked_options
from tfbridge.images.decoder import image_parser
from tfbridge.images.features import IMAGE_KEY, LABEL_KEY, ItemKeys
from tfbridge.images.targets import specs, unmoved
from tfbridge.images.targets.decoder import TargetsDecoder
from tfbridge.images.targets.layout import find_layout, without_targets
from tfbridge.pickling import pickled_publicly, require_known_version
from tfbridge.pipeline.recipe import Decoding, RecipeContext, build_decoding

_PICKLE_VERSION = 2  # It adds the targets. A recipe without any is still saved as version 1.


@pickled_publicly
class Images(TransformRecipe):
    """The recipe that gives what a torchvision or timm transform would, from kernels on threads.

        train = Images(timm.data.create_transform(224, is_training=True))
        test = Images(weights.transforms(), label_key=None, keep=["image/filename"])
        scenes = Images(v2_transform, targets={"boxes": Boxes("image/object/bbox")})

    An item is the tuple `(image, label, kept)`, without the parts that are not asked for. The
    transform is read once, here, so make a new recipe after you edit it. See docs/images.md.

    Args:
        transform: a function of a Pillow image in RGB, as for `ImageFolder`. A list of them gives
            a list of views, from one decode.
        targets: what the transform gets and moves beside the image, by name: `Boxes`, `Masks`, a
            spec by its key, or the key of a list of numbers. They take the place of the label.
            See docs/detection.md.
        image_key: the feature that holds the encoded image.
        label_key: the feature that holds the label, or None for no label.
        label_offset: the stored label of class 0; by default 1 for the default key, and else 0.
        keep: features to pass along in a dict: their specs by key, or a list of the keys of
            single values.
        channels_last: give batches the memory order of [N, H, W, C].
        dtype: float32, float16 or bfloat16, to cast the result to.
        on_device: with "normalize", images cross to the device of a `Loader` as uint8, and are
            converted, normalised and erased there, to the same values.
    """

    def __init__(
        self,
        transform: Callable[[Any], Any] | Sequence[Callable[[Any], Any]],
        *,
        targets: Mapping[str, Any] | None = None,
        image_key: str = IMAGE_KEY,
        label_key: str | None = LABEL_KEY,
        label_offset: int | None = None,
        keep: Sequence[str] | Mapping[str, Any] | None = None,
        channels_last: bool = False,
        dtype: Any = None,
        on_device: str | None = None,
    ) -> None:
        self._targets = specs.checked_targets(targets)
        if self._targets:
            if label_key not in (LABEL_KEY, None) or label_offset:
                raise ArgumentError(
                    "targets take the place of the label, and are given as they are stored. Drop "
                    'label_key and label_offset, and add the key to targets, as "labels".'
                )
            label_key = None
        keys = ItemKeys(image_key, label_key, keep)
        options = checked_options(transform, keys, label_offset, channels_last, dtype, on_device)
        self._read(transform, options, specs.kinds_of(self._targets))
        self._require_moved_targets(keys, None)

    def _require_moved_targets(self, keys: ItemKeys, context: RecipeContext | None) -> None:
        if any(view.transform.moves_at_random for view in self._views):
            unmoved.require_none_kept(keys, context)
            unmoved.require_none_plain(specs.plain_specs(self._targets), keys.image, context)

    def __getstate__(self) -> dict[str, Any]:
        if self._targets:
            return {"version": _PICKLE_VERSION, **self._arguments(), "targets": self._targets}
        return {"version": 1, **self._arguments()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_version("Images", state["version"], _PICKLE_VERSION)
        self._targets = state.get("targets", {})
        self._restore(state, specs.kinds_of(self._targets))


@build_decoding.register
def _build_images(recipe: Images, context: RecipeContext) -> Decoding:
    options = recipe._options
    views = recipe._views
    targets = recipe._targets
    if context.declared:  # TFDS counts its labels from 0.
        declared = without_targets(context.declared, targets)
        keys = options.keys.resolved(declared, type(recipe).__name__)
        options = replace(options, keys=keys, label_offset=options.label_offset or 0)
    keys = options.keys
    recipe._require_moved_targets(keys, context)
    leaves = image_leaves(keys, views)
    if not targets:
        parser = image_parser(leaves, keys, context)
        return recipe._decoding(ImagesDecoder(parser, keys, options, views))
    layout = find_layout(targets, [view.transform.state.targets for view in views], context)
    parser = image_parser({**leaves, **layout.leaves_by_field()}, keys, context)
    decoder = TargetsDecoder(parser, keys, options, views, layout)
    return recipe._decoding(decoder, layout.leaves_to_check(context))


def targets_of(recipe: Images) -> specs.Targets:
    """Return a recipe's `targets` argument. It is empty if there was none."""
    return recipe._targets
