"""Writing a folder of class folders as shuffled ImageNet-style shards."""

from __future__ import annotations

import io
import os
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from tfbridge.errors import (
    ArgumentError,
    CorruptRecordError,
    InputError,
    MissingDataError,
    require_choice,
    require_int,
)
from tfbridge.plan.hashing import ORDER, derive_key
from tfbridge.plan.permutation import Permutation
from tfbridge.recipes.recipe import IMAGE_INFLATION
from tfbridge.records.format.writer import ShardedWriter
from tfbridge.storage.discovery import Path, locate
from tfbridge.tools.common import MAX_IMAGE_THREADS, Report, in_order, progress
from tfbridge.tools.images.annotations import SIDES, Box, canonical, read_boxes, read_classes
from tfbridge.tools.images.restart_markers import Rewriter
from tfbridge.vision.decode import decode_image
from tfbridge.vision.jpeg_header import MAGIC

_IMAGE_KEY = "image/encoded"
_SHARD_BYTES = 128 << 20
_NOT_IMAGES = ".txt", ".xml", ".json", ".csv", ".tsv", ".md", ".db", ".ini"
_MAX_JPEG_SIDE = 65500


def write_images(
    image_dir: Path,
    output_prefix: Path,
    num_shards: int | None = None,
    *,
    classes: Path | None = None,
    save_classes: Path | None = None,
    boxes: Path | None = None,
    box_units: str = "fractions",
    encoding: str | None = None,
    seed: int = 0,
    skip_unreadable: bool = False,
    optimize: bool = False,
    overwrite: bool = False,
) -> Report:
    """Write a folder of class folders as shuffled ImageNet-style shards.

    JPEGs are stored untouched unless `optimize` is set, and other formats are converted to JPEG.

    Args:
        image_dir: a local directory that holds CLASS/IMAGE.
        output_prefix: the shards are named OUTPUT_PREFIX-00000-of-0000N and on.
        num_shards: by default, one for every 128 MB.
        classes: a file that lists the class folders; its first line gets label 1. By default
            they are the folders' sorted names.
        save_classes: a local file to write that list to, for use with another split.
        boxes: a CSV file of bounding boxes, as filename, xmin, ymin, xmax, ymax.
        box_units: whether those are "fractions" of the image or "pixels".
        encoding: of `classes` and `boxes`. By default UTF-8, UTF-16 or UTF-32, as detected.
        seed: decides the order of the records.
        skip_unreadable: leave out unreadable images. Otherwise one of them is an error, and
            nothing is written.
        optimize: give the JPEGs restart markers, as `optimize_images` does. It needs jpegtran.
        overwrite: replace existing shards, and a `save_classes` file that differs.

    Returns:
        A dict.

        `files`: the paths of the shards.
        `records`: the number of images written.
        `classes`: the class names, in the order of their labels from 1.
        `converted`: the number of images that were converted to JPEG.
        `unreadable`: "PATH: reason" for each file that `skip_unreadable` left out.
        `passed_over`: the number of files not taken for images: hidden ones, .txt, .xml and such.
        `images`: present only with `optimize`. It counts the JPEGs that were `rewritten`, and
            those kept as `already_suitable`, `would_grow`, `unsupported` or `damaged`, which
            `optimize_images` explains.
    """
    rewriter = Rewriter() if optimize else None
    require_choice("box_units", box_units, ("fractions", "pixels"))
    key, root = derive_key(ORDER, require_int("seed", seed)), os.path.expanduser(image_dir)
    folders, images, passed_over = _listing(root)
    _refuse_inside(root, output_prefix)
    names = folders if classes is None else read_classes(os.fspath(classes), folders, encoding)
    class_list = "".join(f"{name}\n" for name in names).encode(errors="surrogateescape")
    class_file = None if save_classes is None else pathlib.Path(save_classes).expanduser()
    if class_file:
        _check_class_file(class_file, class_list, [classes, boxes], overwrite)
    in_pixels = box_units == "pixels"
    boxes_of = {} if boxes is None else read_boxes(os.fspath(boxes), images, in_pixels, encoding)
    labels = {name: label for label, name in enumerate(names, 1)}
    if num_shards is None:
        size = sum(_size(root, image) for image in images)
        num_shards = min(size // _SHARD_BYTES + 1, len(images))

    shuffled = [images[n] for n in Permutation(len(images), key)(np.arange(len(images)))]

    def working_bytes(image: str) -> int:
        return IMAGE_INFLATION * _size(root, image)

    def prepared(image: str) -> tuple[dict[str, Any] | str, bool]:
        outcome, was_converted = _record(root, image, labels, boxes_of.get(image, []), in_pixels)
        if rewriter and not isinstance(outcome, str):
            outcome[_IMAGE_KEY] = rewriter.versions(outcome[_IMAGE_KEY])
        return outcome, was_converted

    unreadable, converted = [], 0
    with ShardedWriter(output_prefix, num_shards=num_shards, overwrite=overwrite) as writer:
        with progress("Writing", len(images), " images") as bar:
            outcomes = in_order(prepared, shuffled, MAX_IMAGE_THREADS, working_bytes)
            for (outcome, was_converted), image in zip(outcomes, shuffled):
                if isinstance(outcome, str):
                    unreadable.append(f"{os.path.join(root, image)}: {outcome}")
                elif skip_unreadable or not unreadable:
                    if rewriter:
                        outcome[_IMAGE_KEY] = rewriter.chosen(outcome[_IMAGE_KEY])
                    writer.write(outcome)
                converted += was_converted
                bar.update()
        if unreadable and not (skip_unreadable and writer.num_records):
            raise InputError(
                f"{len(unreadable)} of {len(images)} files are unreadable, so nothing was "
                f"written. Mend them, or pass --skip-unreadable. {'; '.join(sorted(unreadable))}"
            )
        if class_file:
            class_file.parent.mkdir(parents=True, exist_ok=True)
            class_file.write_bytes(class_list)
    return {
        "files": writer.paths,
        "records": writer.num_records,
        "classes": names,
        "converted": converted,
        "unreadable": sorted(unreadable),
        "passed_over": passed_over,
        **({"images": dict(rewriter.outcomes)} if rewriter else {}),
    }


def _size(root: str, image: str) -> int:
    path = os.path.join(root, image)
    return os.path.getsize(path) if os.path.exists(path) else 0


def _listing(root: str) -> tuple[list[str], list[str], int]:
    """Return the class names, the images' paths within `root`, and the number of other files."""
    if (url := locate(root)).is_remote:
        raise ArgumentError(f"{url}: the images must be in a local or mounted directory")
    if not os.path.isdir(root):
        raise MissingDataError(f"{root} is no directory. Name the one that holds the classes.")

    def fail(error: OSError) -> None:
        raise error

    folders, images, passed_over = [], [], 0
    for directory, below, files in os.walk(root, onerror=fail, followlinks=True):
        below[:] = [name for name in below if not name.startswith(".") and name != "__MACOSX"]
        if directory == root:
            folders = sorted(map(canonical, below))
        for name in files:
            if name.startswith(".") or name.lower().endswith(_NOT_IMAGES):
                passed_over += 1
            else:
                images.append(os.path.relpath(os.path.join(directory, name), root))
    if not any(os.sep in image for image in images):
        raise MissingDataError(f"{root} holds no images in class folders, as in CLASS/IMAGE.jpg")
    return folders, sorted(images), passed_over


def _refuse_inside(root: str, prefix: Path) -> None:
    if locate(prefix).is_remote:
        return
    directory = os.path.realpath(os.path.dirname(os.path.expanduser(prefix)))
    if pathlib.Path(directory).is_relative_to(os.path.realpath(root)):
        raise ArgumentError(
            f"the output {os.fspath(prefix)} is inside {root}, so it would be taken for images "
            "next time. Write to another directory."
        )


def _check_class_file(
    path: pathlib.Path, content: bytes, inputs: Sequence[Path | None], overwrite: bool
) -> None:
    """Refuse to replace a differing file with the class list: an input, or without `overwrite`."""
    if path.exists() and path.read_bytes() != content:
        if any(source and path.samefile(os.path.expanduser(source)) for source in inputs):
            raise ArgumentError(f"{path} is an input. Save the classes to another file.")
        if not overwrite:
            raise ArgumentError(
                f"{path} exists, with other classes. Use them with --classes, or replace them "
                "with --overwrite."
            )


def _record(
    root: str, image: str, labels: dict[str, int], boxes: list[Box], in_pixels: bool
) -> tuple[dict[str, Any] | str, bool]:
    """Return the features, or why there are none, and whether the image was converted."""
    if os.sep not in image:
        return "it is in no class folder", False
    try:
        data = pathlib.Path(root, image).read_bytes()
        pixels = _pixels(data)
    except OSError as error:
        return str(error.strerror or error), False
    except CorruptRecordError as error:
        return str(error).partition(". Replace")[0], False
    height, width = pixels.shape[:2]
    if max(height, width) > _MAX_JPEG_SIDE:
        return f"{width} x {height} pixels is too large for JPEG", False
    corners = np.array(boxes, np.float64).reshape(-1, 4)
    if in_pixels:
        # Annotations that count from 1 reach one pixel past the edge.
        if (corners > np.array([width, height] * 2) + 1).any():
            return f"a box lies outside its {width} x {height} pixels", False
        corners = np.minimum(corners / ([width, height] * 2), 1)
    is_jpeg, name = data.startswith(MAGIC), canonical(image.partition(os.sep)[0])
    features = {
        _IMAGE_KEY: data if is_jpeg else _as_jpeg(pixels),
        "image/format": "JPEG",
        "image/height": height,
        "image/width": width,
        "image/filename": os.fsencode(image),
        "image/class/label": labels[name],
        "image/class/text": name.encode(errors="surrogateescape"),
        **{f"image/object/bbox/{side}": values for side, values in zip(SIDES, corners.T)},
    }
    return features, not is_jpeg


def _pixels(data: bytes) -> Any:
    """Return an image's 8-bit pixels. Pillow reads TIFF, AVIF and PPM; `decode_image` the rest."""
    Image.init()
    rarer: list[str] = [name for name in ("TIFF", "AVIF", "PPM") if name in Image.OPEN]
    try:
        image = Image.open(io.BytesIO(data), formats=rarer)
    except (OSError, ValueError, Image.DecompressionBombError):
        return decode_image(data)
    if image.mode in ("I", "F"):
        raise OSError("it has 32-bit samples, whose range is unknown")
    try:
        if image.mode.startswith("I;16"):
            return (np.array(image) >> 8).astype(np.uint8)
        return np.array(image.convert("RGB"))
    except (ValueError, SyntaxError, RuntimeError) as error:
        raise OSError(str(error)) from None


def _as_jpeg(pixels: Any) -> bytes:
    """Return pixels as JPEG, the only format that TensorFlow's training pipeline decodes."""
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "JPEG", quality=95, subsampling=0)
    return encoded.getvalue()
