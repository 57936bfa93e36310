"""A picture of some of a dataset's images, as stored or as a recipe gives them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from tfbridge.errors import ArgumentError, CorruptRecordError, FeatureError, require_int
from tfbridge.example.decode import Value
from tfbridge.images.codecs.decode import decode_image
from tfbridge.records.sources.catalog import Catalog
from tfbridge.storage.discovery import Path, Paths, listed
from tfbridge.tools.common import Report, picture_path
from tfbridge.tools.named_transform import named_transform
from tfbridge.tools.sampling import image_format, parsed, payloads_of, spread

_CELL, _CAPTION, _GAP = 224, 16, 4
_MIN_CELL, _MAX_VIEW_SIDE, _MAX_CAPTION = 128, 1024, 200
_LABEL_KEYS = "image/class/label", "label"


def write_contact_sheet(
    paths: Paths,
    output: Path,
    count: int = 24,
    *,
    recipe: str | None = None,
    train: bool = False,
    image_key: str | None = None,
    index_dir: Path | None = None,
    overwrite: bool = False,
    transform: Any = None,
    caption_key: str | None = None,
) -> Report:
    """Write a PNG with a grid of images from all over the files, with record numbers and labels.

    Args:
        paths: a file, directory, glob, "name@N" or fsspec URL, or a list of those.
        output: the local file to write. It may not be one that `paths` would match.
        count: the number of images, or fewer if there are fewer records.
        recipe: "resnet", "imagenet" or "darknet" shows the images after that `ImageNet`
            preprocessing, without its normalisation. By default they are as stored, scaled to fit.
        train: apply the recipe's augmentation. It needs `recipe`.
        image_key: the feature that holds the images; by default it is detected.
        index_dir: where indexes are kept; by default the user's cache.
        overwrite: replace an existing `output`.
        transform: show each view that `Images` of this gives, with any normalisation that it knows
            undone. As a str it is "module:name".
        caption_key: the feature to write under each image; by default the label.

    Returns:
        A dict.

        `path`: the absolute path of the PNG.
        `image_key`: the feature that is shown.
        `records`: the numbers of the records that are shown, from 0 across all the files.
    """
    if train and recipe is None:
        raise ArgumentError("--train shows a recipe's augmentation, so it needs --recipe")
    if transform is not None and recipe is not None:
        raise ArgumentError("--transform takes the place of --recipe")
    own = None if transform is None else named_transform(transform)
    named = listed(paths)
    path = picture_path(output, named, overwrite)
    catalog = Catalog(named, index_dir)
    chosen = spread(catalog, require_int("count", count, 1))
    examples = [parsed(payload)[1] for payload in payloads_of(catalog, chosen)]
    key = image_key or next((key for example in examples for key in _image_keys(example)), None)
    if key is None or not examples:
        raise FeatureError(f"{', '.join(named)}: found no feature that holds encoded images")
    if caption_key is not None and not any(caption_key in example for example in examples):
        raise FeatureError(
            f"{', '.join(named)}: no record on the sheet has the feature {caption_key!r}. Give "
            f"--caption-key one of {sorted(examples[0])}."
        )
    label_key = next((k for k in _LABEL_KEYS if all(_is_label(e.get(k)) for e in examples)), None)

    records = chosen.tolist()
    if own:
        from tfbridge.tools.inspect.pictures import pictures_of  # It loads torch.

        images_recipe = own.recipe(key)
        views = pictures_of(images_recipe, _loaded(named, images_recipe, records, index_dir))
    elif recipe:
        from tfbridge.images.imagenet.recipe import ImageNet  # It loads torch.

        options: Any = {"layout": "HWC", "dtype": "uint8", "image_key": key, "label_key": None}
        made = _loaded(named, ImageNet(recipe, train=train, **options), records, index_dir)
        views = [[Image.fromarray(image.numpy())] for image in made]
    else:
        views = [[_stored(catalog, n, key, example)] for n, example in zip(records, examples)]
    images, captions = [], []
    for number, example, pictures in zip(records, examples, views):
        caption = f", label {_text(example[label_key])}" if label_key else ""
        caption = caption if caption_key is None else f": {_text(example.get(caption_key))}"
        images += [_fitted(p) if max(p.size) > _MAX_VIEW_SIDE else p for p in pictures]
        captions += [f"record {number}{caption}"] * len(pictures)
    path.parent.mkdir(parents=True, exist_ok=True)
    _sheet(images, captions).save(path, "PNG")
    return {"path": str(path), "image_key": key, "records": records}


def _loaded(paths: Paths, recipe: Any, records: list[int], index_dir: Path | None) -> list[Any]:
    """Return the image, or the views, that a recipe gives for each record."""
    from tfbridge.datasets.indexed import IndexedShards  # It loads torch.

    dataset = IndexedShards(listed(paths), transform=recipe, seed=0, index_dir=index_dir)
    return [image for (image,) in dataset.__getitems__(records)]


def _text(values: Value) -> str:
    """Return the start of a feature's values as one line."""
    shown = [] if values is None else values[:_MAX_CAPTION]
    words = (
        v[:_MAX_CAPTION].decode(errors="replace") if isinstance(v, bytes) else str(v) for v in shown
    )
    line = " ".join(words)[:_MAX_CAPTION]
    return "".join(letter if letter.isprintable() else " " for letter in line)


def _image_keys(example: dict[str, Value]) -> Iterator[str]:
    # Masks and depth maps are images too, so the usual names come first.
    for key in sorted(example, key=lambda key: (key not in ("image/encoded", "image"), key)):
        values = example[key]
        if isinstance(values, list) and values and image_format(values[0]):
            yield key


def _is_label(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.shape == (1,) and value.dtype.kind == "i"


def _stored(catalog: Catalog, record: int, key: str, example: dict[str, Value]) -> Image.Image:
    """Return a record's image as stored, scaled to fit a cell of the sheet."""
    values = example.get(key)
    if not (isinstance(values, list) and values):
        raise FeatureError(
            f"{catalog.describe(record)}: feature {key!r}: expected an encoded image, found none. "
            "Name the right key with --image-key."
        )
    try:
        image = Image.fromarray(decode_image(values[0]))
    except CorruptRecordError as error:
        raise CorruptRecordError(f"{catalog.describe(record)}: feature {key!r}: {error}") from None
    return _fitted(image)


def _fitted(image: Image.Image) -> Image.Image:
    scale = _CELL / max(image.size)
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    return image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS)


def _sheet(images: list[Image.Image], captions: list[str]) -> Image.Image:
    """Return the images as one grid, each above its caption."""
    side = max(_MIN_CELL, *(max(image.size) for image in images))
    columns = math.ceil(math.sqrt(len(images) * 1.5)) if len(images) > 1 else 1
    width, height = side + _GAP, side + _CAPTION + _GAP
    sheet = Image.new("RGB", (columns * width, math.ceil(len(images) / columns) * height), "white")
    for number, (image, caption) in enumerate(zip(images, captions)):
        left, top = number % columns * width, number // columns * height
        sheet.paste(image, (left + (side - image.width) // 2, top + (side - image.height) // 2))
        strip = Image.new("RGB", (side, _CAPTION), "white")  # It cuts off a long caption.
        ImageDraw.Draw(strip).text((2, 2), caption, "black")
        sheet.paste(strip, (left, top + side))
    return sheet
