"""Drawing a contact sheet: a grid of a dataset's images, as stored or as a recipe gives them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageDraw

from tfbridge.errors import ArgumentError, CorruptRecordError, FeatureError, require_int
from tfbridge.example.decode import Value
from tfbridge.images.codecs.decode import decode_image
from tfbridge.records.sources.catalog import Catalog
from tfbridge.storage.discovery import Path, Paths, locate_all
from tfbridge.tools.common import Report, check_figure_path
from tfbridge.tools.named_transform import resolve_transform
from tfbridge.tools.sampling import choose_records, image_format, parse_record, read_payloads

if TYPE_CHECKING:
    from tfbridge.images.augment.recipe import Images
    from tfbridge.images.imagenet.recipe import ImageNet

_Example = dict[str, Value]

# In pixels.
_THUMBNAIL_SIDE = 224
_MIN_CELL_SIDE = 128
_MAX_VIEW_SIDE = 1024  # A recipe's output is shown at its own size, up to this.
_CAPTION_HEIGHT = 16
_GAP = 4

_COLUMNS_PER_ROW = 1.5  # The grid's aspect ratio.
_MAX_CAPTION_LENGTH = 200
_USUAL_IMAGE_KEYS = ("image/encoded", "image")
_USUAL_LABEL_KEYS = ("image/class/label", "label")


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
    user_transform = None if transform is None else resolve_transform(transform)
    inputs = locate_all(paths)
    path = check_figure_path(output, inputs, overwrite)

    catalog = Catalog(inputs, index_dir)
    chosen = choose_records(catalog, require_int("count", count, 1))
    examples = [parse_record(payload).features for payload in read_payloads(catalog, chosen)]
    records = chosen.tolist()
    key = image_key or _find_image_key(examples)
    if key is None or not examples:
        raise FeatureError(f"{', '.join(inputs)}: found no feature that holds encoded images")
    if caption_key is not None and not any(caption_key in example for example in examples):
        raise FeatureError(
            f"{', '.join(inputs)}: no record on the sheet has the feature {caption_key!r}. Give "
            f"--caption-key one of {sorted(examples[0])}."
        )

    if user_transform is not None:
        from tfbridge.tools.inspect.rendering import render_views  # It loads torch.

        images_recipe = user_transform.make_recipe(key)
        outputs = _apply_recipe(images_recipe, inputs, records, index_dir)
        images_by_record = render_views(images_recipe, outputs)
    elif recipe:
        outputs = _apply_recipe(
            _make_imagenet_recipe(recipe, train, key), inputs, records, index_dir
        )
        images_by_record = [[Image.fromarray(pixels.numpy())] for pixels in outputs]
    else:
        images_by_record = [
            [_read_thumbnail(catalog, record, example, key)]
            for record, example in zip(records, examples)
        ]

    cells = []
    for images, caption in zip(images_by_record, _make_captions(records, examples, caption_key)):
        for image in images:
            if max(image.size) > _MAX_VIEW_SIDE:
                image = _make_thumbnail(image)
            cells.append((image, caption))
    path.parent.mkdir(parents=True, exist_ok=True)
    _draw_grid(cells).save(path, "PNG")
    return {"path": str(path), "image_key": key, "records": records}


def _find_image_key(examples: Sequence[_Example]) -> str | None:
    """Return a feature that holds encoded images, from the first example that has any."""
    for example in examples:
        # Masks and depth maps are images too, so the usual names come first.
        for key in sorted(example, key=lambda name: (name not in _USUAL_IMAGE_KEYS, name)):
            values = example[key]
            if isinstance(values, list) and values and image_format(values[0]):
                return key
    return None


def _make_imagenet_recipe(preprocessing: str, train: bool, image_key: str) -> ImageNet:
    from tfbridge.images.imagenet.recipe import ImageNet  # It loads torch.

    return ImageNet(
        preprocessing, train=train, layout="HWC", dtype="uint8", image_key=image_key, label_key=None
    )


def _apply_recipe(
    recipe: Images | ImageNet, paths: Paths, records: list[int], index_dir: Path | None
) -> list[Any]:
    """Return the image, or the views, that a recipe gives for each record."""
    from tfbridge.datasets.indexed import IndexedShards  # It loads torch.

    dataset = IndexedShards(locate_all(paths), transform=recipe, seed=0, index_dir=index_dir)
    return [image for (image,) in dataset.__getitems__(records)]


def _read_thumbnail(catalog: Catalog, record: int, example: _Example, key: str) -> Image.Image:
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
    return _make_thumbnail(image)


def _make_thumbnail(image: Image.Image) -> Image.Image:
    scale = _THUMBNAIL_SIDE / max(image.size)
    width = max(round(image.width * scale), 1)
    height = max(round(image.height * scale), 1)
    resampling = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS
    return image.resize((width, height), resampling)


def _make_captions(
    records: Sequence[int], examples: Sequence[_Example], caption_key: str | None
) -> list[str]:
    """Return each record's number, with the feature `caption_key` or else with any label."""
    label_key = _find_label_key(examples)
    captions = []
    for record, example in zip(records, examples):
        caption = f"record {record}"
        if caption_key is not None:
            caption += f": {_format_values(example.get(caption_key))}"
        elif label_key is not None:
            caption += f", label {_format_values(example[label_key])}"
        captions.append(caption)
    return captions


def _find_label_key(examples: Sequence[_Example]) -> str | None:
    for key in _USUAL_LABEL_KEYS:
        if all(_is_one_integer(example.get(key)) for example in examples):
            return key
    return None


def _is_one_integer(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.shape == (1,) and value.dtype.kind == "i"


def _format_values(values: Value) -> str:
    """Return the start of a feature's values as one line."""
    if values is None:
        return ""
    words = []
    for value in values[:_MAX_CAPTION_LENGTH]:
        if isinstance(value, bytes):
            words.append(value[:_MAX_CAPTION_LENGTH].decode(errors="replace"))
        else:
            words.append(str(value))
    line = " ".join(words)[:_MAX_CAPTION_LENGTH]
    return "".join(char if char.isprintable() else " " for char in line)


def _draw_grid(cells: Sequence[tuple[Image.Image, str]]) -> Image.Image:
    """Return the images as one grid, each centred above its caption."""
    side = max(_MIN_CELL_SIDE, *(max(image.size) for image, _ in cells))
    cell_width = side + _GAP
    cell_height = side + _CAPTION_HEIGHT + _GAP
    num_columns = 1
    if len(cells) > 1:
        num_columns = math.ceil(math.sqrt(len(cells) * _COLUMNS_PER_ROW))
    num_rows = math.ceil(len(cells) / num_columns)

    sheet = Image.new("RGB", (num_columns * cell_width, num_rows * cell_height), "white")
    for index, (image, caption) in enumerate(cells):
        row, column = divmod(index, num_columns)
        left = column * cell_width
        top = row * cell_height
        sheet.paste(image, (left + (side - image.width) // 2, top + (side - image.height) // 2))
        strip = Image.new("RGB", (side, _CAPTION_HEIGHT), "white")  # It cuts off a long caption.
        ImageDraw.Draw(strip).text((2, 2), caption, "black")
        sheet.paste(strip, (left, top + side))
    return sheet
