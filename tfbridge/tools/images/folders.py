"""Writing a folder of class folders as shuffled ImageNet-style shards.

The folder is called `root` here, and an image is known by its path within it.
"""

from __future__ import annotations

import os
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

import numpy as np

from tfbridge.errors import ArgumentError, InputError, MissingDataError, require_int
from tfbridge.host.prefetch import map_in_order
from tfbridge.images.codecs.decode import IMAGE_INFLATION
from tfbridge.images.reencoding.restart_markers import Candidates, Rewriter
from tfbridge.images.reencoding.shrinking import ALREADY_SMALL, RESIZED, make_shrinker
from tfbridge.plan.hashing import ORDER, derive_key
from tfbridge.plan.permutation import Permutation
from tfbridge.storage.discovery import Path, locate
from tfbridge.storage.staging import ShardNames
from tfbridge.tools.common import MAX_IMAGE_THREADS, Report, progress
from tfbridge.tools.images.annotations import (
    Box,
    is_hidden,
    list_class_folders,
    read_boxes,
    read_classes,
)
from tfbridge.tools.images.image_files import IMAGE_KEY, ImageReader, ImageRecord, Unreadable
from tfbridge.tools.images.labels import check_against_folders, check_against_shards
from tfbridge.tools.inputs.csv_rows import CsvOptions
from tfbridge.writing.writers import ShardedWriter

_SHARD_BYTES = 128 << 20
_NON_IMAGE_EXTENSIONS = (".txt", ".xml", ".json", ".csv", ".tsv", ".md", ".db", ".ini")


def write_images(
    image_dir: Path,
    output_prefix: Path,
    num_shards: int | None = None,
    *,
    classes: Path | None = None,
    save_classes: Path | None = None,
    boxes: Path | None = None,
    box_units: str = "fractions",
    skip_unmatched_boxes: bool = False,
    quoting: str | None = None,
    encoding: str | None = None,
    exif: str | None = None,
    bit_depth: int | None = None,
    seed: int = 0,
    skip_unreadable: bool = False,
    optimize: bool = False,
    overwrite: bool = False,
    short_side: int | None = None,
    quality: int | None = None,
) -> Report:
    """Write a folder of class folders as shuffled ImageNet-style shards.

    JPEGs are stored untouched unless `optimize`, `short_side` or `exif` changes them, and other
    formats are converted to JPEG. It is an error if a split beside this one, as a folder or as
    shards, has other labels.

    Args:
        image_dir: a local directory that holds CLASS/IMAGE.
        output_prefix: the shards are named OUTPUT_PREFIX-00000-of-0000N and on.
        num_shards: by default, one for every 128 MB.
        classes: a file that lists the class folders; its first line gets label 1. Or the directory
            of another split, for its labels. By default they are the folders' sorted names.
        save_classes: a local file to write that list to, for use with another split.
        boxes: a CSV file of bounding boxes, as filename, xmin, ymin, xmax, ymax.
        box_units: whether those are "fractions" of the image or "pixels".
        skip_unmatched_boxes: leave out boxes for images that are not here. Otherwise they are an
            error, unless every image has a box.
        quoting: of `boxes`, as for `write_records`.
        encoding: of `classes` and `boxes`. By default UTF-8, UTF-16 or UTF-32, as detected.
        exif: "apply" stores photographs with an EXIF rotation upright, and "ignore" keeps their
            pixels. By default they are kept, and with `boxes` they are an error.
        bit_depth: how many bits of 16-bit samples are used, such as 12. By default all, and an
            image that uses 14 or fewer is an error.
        seed: decides the order of the records.
        skip_unreadable: leave out unreadable images. Otherwise one of them is an error, and
            nothing is written.
        optimize: give the JPEGs restart markers, as `optimize_images` does. It needs jpegtran.
        overwrite: replace existing shards, and a `save_classes` file that differs.
        short_side: resize larger images, as `optimize_images` does. It is lossy, and takes the
            place of `optimize`.
        quality: of the resized JPEGs, from 1 to 100; by default 90.

    Returns:
        A dict.

        `files`: the paths of the shards.
        `records`: the number of images written.
        `classes`: the class names, in the order of their labels from 1.
        `converted`: the number of images that were converted to JPEG.
        `rotated`, `exif`: the number of images with an EXIF rotation, and "apply" or "ignore".
        `unmatched_boxes`: the number of boxes for images that are not here.
        `unreadable`: "PATH: reason" for each file that `skip_unreadable` left out.
        `passed_over`: the number of files not taken for images: hidden ones, .txt, .xml and such.
        `images`: present only with `optimize`. It counts the JPEGs that were `rewritten`, and
            those kept as `already_suitable`, `would_grow`, `unsupported` or `damaged`, which
            `optimize_images` explains. With `short_side` it is present too, and counts the images
            that were `resized` and those `already_small`.
        `lossy`: present only with `short_side`. It has the `short_side` and the `quality`.
    """
    shrinker = make_shrinker(short_side, quality)
    rewriter = Rewriter() if optimize and not shrinker else None
    shuffle_key = derive_key(ORDER, require_int("seed", seed))
    root = os.path.expanduser(image_dir)
    reader = ImageReader(root, box_units, boxes is not None, exif, bit_depth, shrinker)
    csv_options = CsvOptions(header=False, quoting=quoting, encoding=encoding)
    images, num_passed_over = _list_images(root)
    class_names = list_class_folders(root)
    _check_output_is_outside(root, output_prefix)

    if classes is not None:
        class_names = read_classes(os.fspath(classes), class_names, encoding)
    class_file = None
    if save_classes is not None:
        class_file = pathlib.Path(save_classes).expanduser()
        _check_class_file(class_file, class_names, [classes, boxes], overwrite)
    if classes is None:
        check_against_folders(root, class_names)

    boxes_by_image: dict[str, list[Box]] = {}
    num_unmatched_boxes = 0
    if boxes is not None:
        boxes_by_image, num_unmatched_boxes = read_boxes(
            os.fspath(boxes), csv_options, images, box_units == "pixels", skip_unmatched_boxes
        )
    if num_shards is None:
        total_bytes = sum(_file_size(root, image) for image in images)
        num_shards = min(total_bytes // _SHARD_BYTES + 1, len(images))
    order = Permutation(len(images), shuffle_key)(np.arange(len(images)))
    shuffled = [images[index] for index in order]

    with ShardedWriter(output_prefix, num_shards=num_shards, overwrite=overwrite) as writer:
        check_against_shards(ShardNames(output_prefix, ""), class_names)
        loaded = _load_images(shuffled, reader, class_names, boxes_by_image, rewriter)
        totals = _write_loaded(loaded, len(images), writer, rewriter, skip_unreadable)
        if class_file is not None:
            class_file.parent.mkdir(parents=True, exist_ok=True)
            class_file.write_bytes(_format_class_list(class_names))

    report: Report = {
        "files": writer.paths,
        "records": writer.num_records,
        "classes": class_names,
        "converted": totals.converted,
        "rotated": totals.rotated,
        "exif": exif or "ignore",
        "unmatched_boxes": num_unmatched_boxes,
        "unreadable": sorted(totals.unreadable),
        "passed_over": num_passed_over,
    }
    if rewriter is not None:
        report["images"] = dict(rewriter.outcomes)
    if shrinker is not None:
        num_small = writer.num_records - totals.resized
        report["images"] = {RESIZED: totals.resized, ALREADY_SMALL: num_small}
        report["lossy"] = shrinker._asdict()
    return report


class _LoadedImage(NamedTuple):
    path: str
    record: ImageRecord | Unreadable
    candidates: Candidates | None  # Its copies with restart markers, if those are wanted.


@dataclass
class _Totals:
    converted: int = 0
    resized: int = 0
    rotated: int = 0
    unreadable: list[str] = field(default_factory=list)  # Each is "PATH: reason".


def _load_images(
    images: Sequence[str],
    reader: ImageReader,
    class_names: Sequence[str],
    boxes_by_image: Mapping[str, list[Box]],
    rewriter: Rewriter | None,
) -> Iterator[_LoadedImage]:
    """Read and encode the images ahead on threads, and yield them in order."""
    labels = {name: label for label, name in enumerate(class_names, 1)}

    def load(image: str) -> _LoadedImage:
        record = reader.read(image, labels, boxes_by_image.get(image, []))
        candidates = None
        if rewriter is not None and isinstance(record, ImageRecord):
            candidates = rewriter.make_candidates(record.jpeg)
        return _LoadedImage(os.path.join(reader.root, image), record, candidates)

    def working_bytes(image: str) -> int:
        return IMAGE_INFLATION * _file_size(reader.root, image)

    return map_in_order(load, images, MAX_IMAGE_THREADS, working_bytes)


def _write_loaded(
    loaded: Iterator[_LoadedImage],
    num_images: int,
    writer: ShardedWriter,
    rewriter: Rewriter | None,
    skip_unreadable: bool,
) -> _Totals:
    """Write the records. An unreadable file is an error, unless it is skipped and others work."""
    totals = _Totals()
    with progress("Writing", num_images, " images") as bar:
        for path, record, candidates in loaded:
            if isinstance(record, Unreadable):
                totals.unreadable.append(f"{path}: {record.reason}")
            # After a failure, the rest are read only so that the error can name every bad file.
            elif skip_unreadable or not totals.unreadable:
                jpeg = record.jpeg
                if rewriter is not None and candidates is not None:
                    jpeg = rewriter.choose(candidates)
                writer.write({IMAGE_KEY: jpeg, **record.metadata})
                totals.converted += record.was_converted
                totals.resized += record.was_resized
                totals.rotated += record.is_rotated
            bar.update()
    if totals.unreadable and not (skip_unreadable and writer.num_records):
        problems = "; ".join(sorted(totals.unreadable))
        raise InputError(
            f"{len(totals.unreadable)} of {num_images} files are unreadable, so nothing was "
            f"written. Mend them, or pass --skip-unreadable. {problems}"
        )
    return totals


def _file_size(root: str, image: str) -> int:
    """Return an image file's size, or 0 for a broken link."""
    path = os.path.join(root, image)
    if not os.path.exists(path):
        return 0
    return os.path.getsize(path)


def _list_images(root: str) -> tuple[list[str], int]:
    """Return the images' sorted paths within `root`, and the number of other files."""
    location = locate(root)
    if location.is_remote:
        raise ArgumentError(f"{location}: the images must be in a local or mounted directory")
    if not os.path.isdir(root):
        raise MissingDataError(f"{root} is no directory. Name the one that holds the classes.")

    def reraise(error: OSError) -> NoReturn:
        raise error

    images = []
    num_others = 0
    for directory, subdirectories, files in os.walk(root, onerror=reraise, followlinks=True):
        subdirectories[:] = [name for name in subdirectories if not is_hidden(name)]
        for name in files:
            if name.startswith(".") or name.lower().endswith(_NON_IMAGE_EXTENSIONS):
                num_others += 1
            else:
                images.append(os.path.relpath(os.path.join(directory, name), root))
    if not any(os.sep in image for image in images):
        raise MissingDataError(f"{root} holds no images in class folders, as in CLASS/IMAGE.jpg")
    return sorted(images), num_others


def _check_output_is_outside(root: str, prefix: Path) -> None:
    if locate(prefix).is_remote:
        return
    directory = os.path.realpath(os.path.dirname(os.path.expanduser(prefix)))
    if pathlib.Path(directory).is_relative_to(os.path.realpath(root)):
        raise ArgumentError(
            f"the output {os.fspath(prefix)} is inside {root}, so it would be taken for images "
            "next time. Write to another directory."
        )


def _format_class_list(class_names: Sequence[str]) -> bytes:
    return "".join(f"{name}\n" for name in class_names).encode(errors="surrogateescape")


def _check_class_file(
    path: pathlib.Path, class_names: Sequence[str], inputs: Sequence[Path | None], overwrite: bool
) -> None:
    """Refuse to change an existing file if it is one of `inputs`, or without `overwrite`."""
    if not path.exists() or path.read_bytes() == _format_class_list(class_names):
        return
    if any(source and path.samefile(os.path.expanduser(source)) for source in inputs):
        raise ArgumentError(f"{path} is an input. Save the classes to another file.")
    if not overwrite:
        raise ArgumentError(
            f"{path} exists, with other classes. Use them with --classes, or replace them "
            "with --overwrite."
        )
