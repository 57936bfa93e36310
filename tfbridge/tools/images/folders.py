"""Writing a folder of class folders as shuffled ImageNet-style shards."""

from __future__ import annotations

import os
import pathlib
from collections.abc import Sequence

import numpy as np

from tfbridge.errors import ArgumentError, InputError, MissingDataError, require_int
from tfbridge.images.codecs.decode import IMAGE_INFLATION
from tfbridge.images.reencoding.restart_markers import Rewriter
from tfbridge.images.reencoding.shrinking import RESIZED, SMALL, shrinker_for
from tfbridge.plan.hashing import ORDER, derive_key
from tfbridge.plan.permutation import Permutation
from tfbridge.records.format.writer import ShardedWriter
from tfbridge.storage.discovery import Path, locate
from tfbridge.storage.staging import ShardNames
from tfbridge.tools.common import MAX_IMAGE_THREADS, Report, in_order, progress
from tfbridge.tools.images.annotations import (
    Box,
    class_folders,
    is_hidden,
    read_boxes,
    read_classes,
)
from tfbridge.tools.images.image_files import IMAGE_KEY, ImageReader, Outcome
from tfbridge.tools.images.labels import check_against_folders, check_against_shards
from tfbridge.tools.inputs.csv_rows import CsvOptions

_SHARD_BYTES = 128 << 20
_NOT_IMAGES = ".txt", ".xml", ".json", ".csv", ".tsv", ".md", ".db", ".ini"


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
    shrinker = shrinker_for(short_side, quality)
    rewriter = Rewriter() if optimize and not shrinker else None
    key, root = derive_key(ORDER, require_int("seed", seed)), os.path.expanduser(image_dir)
    reader = ImageReader(root, box_units, boxes is not None, exif, bit_depth, shrinker)
    csv_options = CsvOptions(header=False, quoting=quoting, encoding=encoding)
    images, passed_over = _listing(root)
    folders = class_folders(root)
    _refuse_inside(root, output_prefix)
    names = folders if classes is None else read_classes(os.fspath(classes), folders, encoding)
    class_list = "".join(f"{name}\n" for name in names).encode(errors="surrogateescape")
    class_file = None if save_classes is None else pathlib.Path(save_classes).expanduser()
    if class_file:
        _check_class_file(class_file, class_list, [classes, boxes], overwrite)
    if classes is None:
        check_against_folders(root, names)
    boxes_of: dict[str, list[Box]] = {}
    unmatched = 0
    if boxes is not None:
        boxes_of, unmatched = read_boxes(
            os.fspath(boxes), csv_options, images, box_units == "pixels", skip_unmatched_boxes
        )
    labels = {name: label for label, name in enumerate(names, 1)}
    if num_shards is None:
        size = sum(_size(root, image) for image in images)
        num_shards = min(size // _SHARD_BYTES + 1, len(images))

    shuffled = [images[n] for n in Permutation(len(images), key)(np.arange(len(images)))]

    def working_bytes(image: str) -> int:
        return IMAGE_INFLATION * _size(root, image)

    def prepared(image: str) -> Outcome:
        outcome = reader.read(image, labels, boxes_of.get(image, []))
        if rewriter and not isinstance(outcome.record, str):
            outcome.record[IMAGE_KEY] = rewriter.versions(outcome.record[IMAGE_KEY])
        return outcome

    unreadable = []
    converted = resized = rotated = 0
    with ShardedWriter(output_prefix, num_shards=num_shards, overwrite=overwrite) as writer:
        check_against_shards(ShardNames(output_prefix, ""), names)
        with progress("Writing", len(images), " images") as bar:
            outcomes = in_order(prepared, shuffled, MAX_IMAGE_THREADS, working_bytes)
            for (outcome, was_converted, was_resized, is_rotated), image in zip(outcomes, shuffled):
                if isinstance(outcome, str):
                    unreadable.append(f"{os.path.join(root, image)}: {outcome}")
                elif skip_unreadable or not unreadable:
                    if rewriter:
                        outcome[IMAGE_KEY] = rewriter.chosen(outcome[IMAGE_KEY])
                    writer.write(outcome)
                converted += was_converted
                resized += was_resized
                rotated += is_rotated
                bar.update()
        if unreadable and not (skip_unreadable and writer.num_records):
            raise InputError(
                f"{len(unreadable)} of {len(images)} files are unreadable, so nothing was "
                f"written. Mend them, or pass --skip-unreadable. {'; '.join(sorted(unreadable))}"
            )
        if class_file:
            class_file.parent.mkdir(parents=True, exist_ok=True)
            class_file.write_bytes(class_list)
    counts = {RESIZED: resized, SMALL: writer.num_records - resized}
    return {
        "files": writer.paths,
        "records": writer.num_records,
        "classes": names,
        "converted": converted,
        "rotated": rotated,
        "exif": exif or "ignore",
        "unmatched_boxes": unmatched,
        "unreadable": sorted(unreadable),
        "passed_over": passed_over,
        **({"images": dict(rewriter.outcomes)} if rewriter else {}),
        **({"images": counts, "lossy": shrinker._asdict()} if shrinker else {}),
    }


def _size(root: str, image: str) -> int:
    path = os.path.join(root, image)
    return os.path.getsize(path) if os.path.exists(path) else 0


def _listing(root: str) -> tuple[list[str], int]:
    """Return the images' paths within `root`, and the number of other files."""
    if (url := locate(root)).is_remote:
        raise ArgumentError(f"{url}: the images must be in a local or mounted directory")
    if not os.path.isdir(root):
        raise MissingDataError(f"{root} is no directory. Name the one that holds the classes.")

    def fail(error: OSError) -> None:
        raise error

    images = []
    passed_over = 0
    for directory, below, files in os.walk(root, onerror=fail, followlinks=True):
        below[:] = [name for name in below if not is_hidden(name)]
        for name in files:
            if name.startswith(".") or name.lower().endswith(_NOT_IMAGES):
                passed_over += 1
            else:
                images.append(os.path.relpath(os.path.join(directory, name), root))
    if not any(os.sep in image for image in images):
        raise MissingDataError(f"{root} holds no images in class folders, as in CLASS/IMAGE.jpg")
    return sorted(images), passed_over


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
