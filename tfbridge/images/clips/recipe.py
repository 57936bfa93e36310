"""`Clips`: the recipe that takes some frames of each video, and runs a transform on them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tfbridge.errors import require_choice, require_int
from tfbridge.images.augment.transform_recipe import TransformRecipe, checked_options
from tfbridge.images.clips.decoder import ClipsDecoder
from tfbridge.images.clips.frames import ClipShape, FramesLeaf
from tfbridge.images.decoder import image_parser
from tfbridge.images.features import IMAGE_KEY, ItemKeys, declared_key
from tfbridge.images.targets import unmoved
from tfbridge.images.targets.specs import checked_key
from tfbridge.pickling import pickled_publicly, require_known_version
from tfbridge.pipeline.recipe import DeclaredFeatures, Decoding, RecipeContext, build_decoding

CLIP_LABEL_KEY = "clip/label/index"
_PICKLE_VERSION = 1
_ADVICE_FOR_TARGETS = (
    "Clips takes no targets. Leave it out, or move the frames and it together in a plain transform."
)


@pickled_publicly
class Clips(TransformRecipe):
    """The recipe for videos whose frames are stored as images. Only a clip's frames are decoded.

        train = Clips(v2.Compose([v2.RandomResizedCrop(224), v2.ToImage()]), train=True, stride=2)

    An item is the tuple `(clip, label, kept)`, without the parts that are not asked for. A clip is
    [T, C, H, W], and its frames share one draw of the transform. See docs/video.md.

    Args:
        transform: as for `Images`. A list of them gives a list of views of the same frames.
        train: start at a random frame. Otherwise the clip is centred.
        key: the feature list, or the list of bytes, that holds an image file for each frame.
        frames: the number of frames in a clip. A video that is too short repeats its last.
        stride: the distance between them.
        label_key: the feature that holds the label, or None for no label.
        label_offset, keep, channels_last, dtype, on_device: as for `Images`.
    """

    def __init__(
        self,
        transform: Callable[[Any], Any] | Sequence[Callable[[Any], Any]],
        *,
        train: bool,
        key: str = IMAGE_KEY,
        frames: int = 16,
        stride: int = 1,
        label_key: str | None = CLIP_LABEL_KEY,
        label_offset: int | None = None,
        keep: Sequence[str] | Mapping[str, Any] | None = None,
        channels_last: bool = False,
        dtype: Any = None,
        on_device: str | None = None,
    ) -> None:
        require_choice("train", train, (True, False))
        key = checked_key(key)
        self._shape = ClipShape(
            require_int("frames", frames, 1), require_int("stride", stride, 1), bool(train)
        )
        keys = ItemKeys(key, label_key, keep)
        options = checked_options(transform, keys, label_offset, channels_last, dtype, on_device)
        self._read(transform, options, {})
        self._require_no_targets(keys, None)

    def _require_no_targets(self, keys: ItemKeys, context: RecipeContext | None) -> None:
        if any(view.transform.moves_at_random for view in self._views):
            unmoved.require_none_kept(keys, context, _ADVICE_FOR_TARGETS)

    def __getstate__(self) -> dict[str, Any]:
        return {"version": _PICKLE_VERSION, **self._arguments(), "clip": self._shape._asdict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_version("Clips", state["version"], _PICKLE_VERSION)
        self._shape = ClipShape(**state["clip"])
        self._restore(state, {})


@build_decoding.register
def _build_clips(recipe: Clips, context: RecipeContext) -> Decoding:
    options = recipe._options
    if context.declared:  # TFDS counts its labels from 0.
        keys = _declared_keys(options.keys, context.declared)
        options = replace(options, keys=keys, label_offset=options.label_offset or 0)
    keys = options.keys
    recipe._require_no_targets(keys, context)
    parser = image_parser({**keys.leaves(), "image": FramesLeaf(keys.image)}, keys, context)
    return recipe._decoding(ClipsDecoder(parser, keys, options, recipe._views, recipe._shape))


def _declared_keys(keys: ItemKeys, declared: DeclaredFeatures) -> ItemKeys:
    """Return the keys, with those that the dataset declares in place of the defaults."""
    if keys.image == IMAGE_KEY:
        keys = replace(keys, image=declared_key("Clips", "key", IMAGE_KEY, declared.video_keys))
    if keys.label == CLIP_LABEL_KEY:
        label = declared_key("Clips", "label_key", CLIP_LABEL_KEY, declared.label_keys)
        keys = replace(keys, label=label)
    return keys
