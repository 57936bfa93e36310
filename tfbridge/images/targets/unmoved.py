"""Refusing boxes and masks that would stay where they are while their image moves at random.

They are recognised by their specs and their keys. Where those leave it open, a few records tell.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tfbridge.errors import ArgumentError
from tfbridge.example.encoded import EncodedImage
from tfbridge.features.schema import sample_records
from tfbridge.images.codecs import png
from tfbridge.images.codecs.formats import image_format
from tfbridge.images.features import ItemKeys
from tfbridge.images.targets.names import BOX_LIST, BOX_SIDE, MASK_NAME, SIDES
from tfbridge.pipeline.recipe import RecipeContext

_Specs = Mapping[str, Any]  # By key. None stands for a key that was given alone.

_NUMERIC_INSTANCE_MASKS = "image/object/mask"  # The Object Detection API may store floats there.


def require_none_kept(keys: ItemKeys, context: RecipeContext | None, advice: str = "") -> None:
    """Raise if `keep` has boxes or masks. Without a `context`, no record is looked at.

    `advice` takes the place of that to use the targets of `Images`.
    """
    keep = keys.keep or {}
    specs = keep if isinstance(keep, Mapping) else dict.fromkeys(keep)
    _require_none("keep", specs, keys.image, context, advice)


def require_none_plain(specs: _Specs, image_key: str, context: RecipeContext | None) -> None:
    """Raise if those of `targets` that are passed along as they are have boxes or masks."""
    _require_none("targets", specs, image_key, context)


def _require_none(
    argument: str, specs: _Specs, image_key: str, context: RecipeContext | None, advice: str = ""
) -> None:
    specs = {key: spec for key, spec in specs.items() if key != image_key}
    stored_masks = _stored_masks(list(specs), context) if context and specs else set()
    for key, spec in specs.items():
        if _holds_boxes(key, spec, argument):
            remedy = _advice_for_boxes(key)
        elif key in stored_masks or _is_mask_file(key, spec):
            remedy = (
                f'Give Images targets={{"mask": Masks({key!r})}}, with instances=True if there is '
                "a mask for each object"
            )
        elif _is_mask_array(key, spec):
            remedy = "Store it as a PNG, and pass it to Images in targets as Masks"
        else:
            continue
        advice = advice or f"{remedy}. Then it moves with the image."
        raise ArgumentError(
            f"{argument} has {key!r}, which would stay as it is stored while the image is cropped, "
            f"flipped or resized at random. {advice}"
        )


def _holds_boxes(key: str, spec: Any, argument: str) -> bool:
    if getattr(spec, "dtype", None) == "bytes":
        return False
    # One number cannot be a list of boxes. It may say which box a photograph was found in.
    is_single = argument == "keep" if spec is None else getattr(spec, "shape", None) == ()
    return bool(BOX_SIDE.search(key) or (BOX_LIST.search(key) and not is_single))


def _advice_for_boxes(key: str) -> str:
    prefix, _, side = key.rpartition("/")
    if side in SIDES:
        return f'Give Images targets={{"boxes": Boxes({prefix!r})}}'
    if BOX_SIDE.search(key):
        return "Store the four sides as one list, and pass that to Images in targets as Boxes"
    return f'Give Images targets={{"boxes": Boxes({key!r}, format=...)}}'


def _is_mask_file(key: str, spec: Any) -> bool:
    return isinstance(spec, EncodedImage) and (spec.channels < 3 or bool(MASK_NAME.search(key)))


def _is_mask_array(key: str, spec: Any) -> bool:
    """Return whether a spec is that of a mask for pixels, and not of one for tokens or classes."""
    if key == _NUMERIC_INSTANCE_MASKS and getattr(spec, "dtype", None) == "float32":
        return True
    return bool(MASK_NAME.search(key)) and len(getattr(spec, "shape", None) or ()) > 1


def _stored_masks(keys: list[str], context: RecipeContext) -> set[str]:
    """Return those of the keys under which a sampled record has a mask's file."""
    found = set()
    for record in sample_records(context.open_catalog(), keys):
        for key, values in record.items():
            if isinstance(values, list) and values and _looks_like_mask(key, values[0]):
                found.add(key)
    return found


def _looks_like_mask(key: str, value: bytes) -> bool:
    """Return whether a value is a PNG of one channel, or any image with a key as masks have."""
    return png.has_one_channel(value) or bool(image_format(value) and MASK_NAME.search(key))
