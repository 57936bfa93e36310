"""Drawing a contact sheet: a grid of a dataset's images, as stored or as a recipe gives them."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageDraw

from tfbridge.backends.selection import Backend
from tfbridge.errors import (
    ArgumentError,
    CorruptRecordError,
    FeatureError,
    InvalidSample,
    require_int,
)
from tfbridge.example.decode import Value
from tfbridge.images.codecs.decode import decode_image
from tfbridge.images.codecs.formats import image_format
from tfbridge.records.sources.catalog import Catalog
from tfbridge.storage.discovery import Path, Paths, locate_all
from tfbridge.tools.common import Report, check_figure_path
from tfbridge.tools.inspect.overlays import Picture
from tfbridge.tools.inspect.recognition import USUAL_IMAGE_KEYS, Job, recognise
from tfbridge.tools.inspect.summaries import SampleSummary
from tfbridge.tools.named_transform import NamedTransform, resolve_transform
from tfbridge.tools.sampling import ParsedRecord, choose_records, parse_record, read_payloads

if TYPE_CHECKING:
    from tfbridge.images.imagenet.recipe import ImageNet
    from tfbridge.pipeline.recipe import Recipe

_Example = dict[str, Value]
_ReadItems = Callable[["Recipe"], Iterator[Any]]

# In pixels.
_THUMBNAIL_SIDE = 224
_MIN_CELL_SIDE = 128
_MAX_VIEW_SIDE = 1024  # A recipe's output is shown at its own size, up to this.
_CAPTION_HEIGHT = 16
_GAP = 4

_COLUMNS_PER_ROW = 1.5  # The grid's aspect ratio.
_MAX_CAPTION_LENGTH = 200
_USUAL_LABEL_KEYS = ("image/class/label", "label", "clip/label/index")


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

    Boxes and masks are drawn over their images. A video is shown as three of its frames.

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
            undone. It may also be an `Images` or a `Clips`. As a str it is "module:name".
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
    payloads = list(read_payloads(catalog, chosen))
    parsed = list(map(parse_record, payloads))
    examples = [record.features for record in parsed]
    records = chosen.tolist()
    job = _recognise_job(catalog, payloads, image_key)
    key = image_key or (job.key if job else _find_image_key(examples))
    if key is None or not examples:
        raise FeatureError(f"{', '.join(inputs)}: found no feature that holds encoded images")
    if caption_key is not None and not any(caption_key in example for example in examples):
        raise FeatureError(
            f"{', '.join(inputs)}: no record on the sheet has the feature {caption_key!r}. Give "
            f"--caption-key one of {sorted(examples[0])}."
        )

    read_items = functools.partial(_read_items, inputs, records, index_dir)

    def pictures_for(job: Job | None) -> Iterable[list[Picture]]:
        if user_transform is not None:
            return _transformed_pictures(read_items, user_transform, key, job)
        if recipe:
            items = read_items(_make_imagenet_recipe(recipe, train, key))
            return ([Picture(Image.fromarray(pixels.numpy()))] for (pixels,) in items)
        if job is not None and job.targets:
            return _transformed_pictures(read_items, None, key, job)
        return (
            _stored_pictures(catalog.describe(number), record, key, is_video=job is not None)
            for number, record in zip(records, parsed)
        )

    captions = _make_captions(records, examples, caption_key)
    is_as_stored = user_transform is None and recipe is None
    try:
        cells = _draw_cells(pictures_for(job), captions, is_as_stored)
    except InvalidSample as error:  # The targets were only a guess.
        cells = _draw_cells(pictures_for(None), captions, is_as_stored)
        warnings.warn(f"the sheet shows no boxes or masks, because of {error}", stacklevel=2)
    path.parent.mkdir(parents=True, exist_ok=True)
    _draw_grid(cells).save(path, "PNG")
    return {"path": str(path), "image_key": key, "records": records}


def _recognise_job(catalog: Catalog, payloads: list[bytes], image_key: str | None) -> Job | None:
    """Return what the records are for, unless the user has chosen other images than its own."""
    summary = SampleSummary(Backend("python"))
    for payload in payloads:
        summary.add(payload)
    job = recognise(summary, catalog)
    return job if job and image_key in (None, job.key) else None


def _transformed_pictures(
    read_items: _ReadItems, transform: NamedTransform | None, key: str, job: Job | None
) -> Iterator[list[Picture]]:
    """Yield each record's pictures after a transform, or with None as they are stored."""
    import torch

    from tfbridge.tools.inspect import rendering

    if transform is None:
        transform = NamedTransform("identity", torch.nn.Identity())
    recipe = rendering.recipe_for_sheet(transform, key, job)
    for item in read_items(recipe):
        yield rendering.render_item(recipe, item)


def _draw_cells(
    pictures: Iterable[list[Picture]], captions: Sequence[str], is_as_stored: bool
) -> list[tuple[Image.Image, str]]:
    """Return each picture of each record as an image that fits a cell, with its caption."""
    cells = []
    for record_pictures, caption in zip(pictures, captions):
        for picture in record_pictures:
            is_scaled = is_as_stored or max(picture.image.size) > _MAX_VIEW_SIDE
            cells.append((picture.draw(_THUMBNAIL_SIDE if is_scaled else None), caption))
    return cells


def _find_image_key(examples: Sequence[_Example]) -> str | None:
    """Return a feature that holds encoded images, from the first example that has any."""
    for example in examples:
        # Masks and depth maps are images too, so the usual names come first.
        for key in sorted(example, key=lambda name: (name not in USUAL_IMAGE_KEYS, name)):
            values = example[key]
            if isinstance(values, list) and values and image_format(values[0]):
                return key
    return None


def _make_imagenet_recipe(preprocessing: str, train: bool, image_key: str) -> ImageNet:
    from tfbridge.images.imagenet.recipe import ImageNet  # It loads torch.

    return ImageNet(
        preprocessing, train=train, layout="HWC", dtype="uint8", image_key=image_key, label_key=None
    )


def _read_items(
    paths: Paths, records: list[int], index_dir: Path | None, recipe: Recipe
) -> Iterator[Any]:
    """Yield a recipe's item for each record. Masks and clips are large, so they come one by one."""
    from tfbridge.datasets.indexed import IndexedShards  # It loads torch.

    dataset = IndexedShards(locate_all(paths), transform=recipe, seed=0, index_dir=index_dir)
    return map(dataset.__getitem__, records)


def _stored_pictures(where: str, record: ParsedRecord, key: str, is_video: bool) -> list[Picture]:
    """Return a record's image as stored, or the first, the middle and the last frame of a video."""
    steps = record.feature_lists.get(key) or [record.features.get(key)]
    files = [file for step in steps if isinstance(step, list) for file in step]
    if not files:
        raise FeatureError(
            f"{where}: feature {key!r}: expected an encoded image, found none. Name the right key "
            "with --image-key."
        )
    numbers = sorted({0, len(files) // 2, len(files) - 1}) if is_video else [0]
    try:
        return [Picture(Image.fromarray(decode_image(files[number]))) for number in numbers]
    except CorruptRecordError as error:
        raise CorruptRecordError(f"{where}: feature {key!r}: {error}") from None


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
