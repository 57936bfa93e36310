"""Reading the class list and the bounding boxes that go with a folder of images.

Each class has a folder of its name, and an image is known by its path within the whole folder.
"""

from __future__ import annotations

import math
import os
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfbridge.errors import InputError
from tfbridge.images.targets.names import SIDES
from tfbridge.tools.inputs.csv_layout import open_table
from tfbridge.tools.inputs.csv_rows import CsvOptions
from tfbridge.tools.inputs.decoding import numbered_lines

Box = tuple[float, ...]  # In the order of `SIDES`.

_FILE_COLUMN_NAMES = ("filename", "file", "path", "image", "imageid", "imagepath", "name")
_MAX_QUOTED = 80  # Characters of a row in an error message.


def normalize_name(name: str) -> str:
    """Return a file's name with its accents composed, so that equal names compare equal.

    macOS stores accents decomposed, and editors do not. An ASCII locale leaves them as bytes.
    """
    decoded = name.encode(errors="surrogateescape").decode(errors="surrogateescape")
    return unicodedata.normalize("NFC", decoded)


def is_hidden(name: str) -> bool:
    """Return whether a folder is the operating system's or a tool's, and holds no images."""
    return name.startswith(".") or name == "__MACOSX"


def list_class_folders(directory: str) -> list[str]:
    """Return the sorted names of the class folders in a directory."""
    with os.scandir(directory) as entries:
        names = [entry.name for entry in entries if entry.is_dir() and not is_hidden(entry.name)]
    return sorted(map(normalize_name, names))


def read_classes(path: str, folders: Sequence[str], encoding: str | None) -> list[str]:
    """Return the class names in a list, in its order. It must include all of `folders`.

    Each line has a folder's name, which a space and a description may follow. A directory stands
    for the list of its own class folders.
    """
    directory = os.path.expanduser(path)
    if os.path.isdir(directory):
        names = list_class_folders(directory)
        if missing := sorted(set(folders).difference(names)):
            raise InputError(
                f"{path} has no folder for the class {missing[0]!r} ({len(missing)} in all). List "
                "all the classes in a file, and give it to every split with --classes."
            )
        return names

    folder_set = set(folders)
    line_numbers = _read_class_lines(path, folder_set, encoding)
    if missing := [folder for folder in folders if folder not in line_numbers]:
        raise InputError(
            f"{path} does not list the folder {missing[0]!r} ({len(missing)} in all). Add each at "
            "the end, on a line of its own, so that the other labels stay."
        )
    if unused := [name for name in line_numbers if name not in folder_set]:
        warnings.warn(
            f"{path}: {len(unused)} class(es) have no folder and still take a label, such as "
            f"{unused[0]!r} on line {line_numbers[unused[0]]}",
            stacklevel=3,
        )
    return list(line_numbers)


def _read_class_lines(path: str, folders: set[str], encoding: str | None) -> dict[str, int]:
    """Return the number of the line that names each class."""
    line_numbers: dict[str, int] = {}
    for number, line in numbered_lines(path, encoding):
        name = normalize_name(line.strip())
        if name not in folders:
            first_word = name.split()[0]
            if first_word in folders:
                name = first_word
        if name in line_numbers:
            raise InputError(
                f"{path}: line {number}: {name!r} is on line {line_numbers[name]} too. "
                "List it once."
            )
        line_numbers[name] = number
    return line_numbers


def read_boxes(
    path: str, options: CsvOptions, images: Sequence[str], in_pixels: bool, skip_unmatched: bool
) -> tuple[dict[str, list[Box]], int]:
    """Return each image's boxes in a CSV file, and the number of boxes that match no image."""
    images_by_alias = _group_by_alias(images)
    boxes: dict[str, list[Box]] = defaultdict(list)
    unmatched_names = []
    for place, name, box in _read_box_rows(path, options, in_pixels):
        alias = normalize_name(name).replace("\\", "/").removeprefix("./")
        matches = images_by_alias.get(alias, [])
        if len(matches) > 1:
            raise InputError(
                f"{place}: {name!r} could be {matches[0]} or {matches[1]}. Name it with its folder."
            )
        if matches:
            boxes[matches[0]].append(box)
        else:
            unmatched_names.append(name)
    if not boxes:
        raise InputError(f"{path} names none of the images, such as {images[0]}")

    # One file may serve several splits. But an image without boxes may be one of those, misnamed.
    without_boxes = next((image for image in images if image not in boxes), None)
    if unmatched_names and without_boxes and not skip_unmatched:
        raise InputError(
            f"{path}: {len(unmatched_names):,} box(es) are for images that are not here, such as "
            f"{unmatched_names[0]!r}, while images such as {without_boxes} have none. Correct the "
            "names, or pass --skip-unmatched-boxes if those boxes are another split's."
        )
    return boxes, len(unmatched_names)


def _group_by_alias(images: Sequence[str]) -> dict[str, list[str]]:
    """Return the images that each path, file name or name without its extension could mean."""
    images_by_alias = defaultdict(list)
    for image in images:
        path = normalize_name(image)
        name = os.path.basename(path)
        stem, _ = os.path.splitext(name)
        for alias in {path, name, stem}:
            images_by_alias[alias].append(image)
    return images_by_alias


class _BoxColumns(NamedTuple):
    indexes: Sequence[int]  # Of the file name, and then of each of `SIDES`.
    total: int  # With any other columns.


_COLUMNS_WITHOUT_HEADER = _BoxColumns(indexes=range(5), total=5)


def _read_box_rows(
    path: str, options: CsvOptions, in_pixels: bool
) -> Iterator[tuple[str, str, Box]]:
    """Yield each box after its place, for error messages, and the name of its image.

    A header, in any row, says where the columns are in the rows after it.
    """
    batches = open_table([path], options, needs_cells=True).rows(path)
    rows = (row for batch in batches for row in zip(batch.texts, batch.cells()))
    columns = _COLUMNS_WITHOUT_HEADER
    for number, (text, cells) in enumerate(rows, 1):
        fields = [cell.strip() for cell in cells]
        if not any(fields):
            continue
        if header := _parse_header(fields):
            columns = header
            continue
        place = f"{path}: row {number}"
        if len(fields) <= max(columns.indexes) or any(fields[columns.total :]):
            raise _not_a_box_error(place, text)
        name, *sides = (fields[index] for index in columns.indexes)
        yield place, name, _parse_box(place, text, sides, in_pixels)


def _parse_header(fields: list[str]) -> _BoxColumns | None:
    """Return the columns that a row names, or None if it is no header."""
    names = [re.sub(r"[\W_]", "", field.lower()) for field in fields]
    file_column = next((name for name in _FILE_COLUMN_NAMES if name in names), None)
    if file_column is None or not set(SIDES) <= set(names):
        return None
    return _BoxColumns([names.index(name) for name in (file_column, *SIDES)], len(names))


def _parse_box(place: str, row: str, sides: list[str], in_pixels: bool) -> Box:
    """Return a row's four sides as numbers, if they make a box in the given units."""
    if in_pixels and any(re.fullmatch(r"\d{1,3},\d{3}", side) for side in sides):
        raise InputError(
            f"{place}: a comma in {row[:_MAX_QUOTED]!r} may mark thousands. Remove it."
        )
    try:
        box = tuple(float(side.replace(",", ".")) for side in sides)
    except ValueError:
        raise _not_a_box_error(place, row) from None
    xmin, ymin, xmax, ymax = box
    if not (0 <= xmin <= xmax < math.inf and 0 <= ymin <= ymax < math.inf):
        raise InputError(
            f"{place}: expected 0 <= min <= max for x and y, found {row[:_MAX_QUOTED]!r}"
        )
    if max(box) > 1 and not in_pixels:
        raise InputError(
            f"{place}: expected fractions of the image, found {max(box):g}. For pixels, pass "
            "--box-units pixels."
        )
    return box


def _not_a_box_error(place: str, row: str) -> InputError:
    return InputError(
        f"{place}: expected filename, {', '.join(SIDES)}, found {row[:_MAX_QUOTED]!r}. Use "
        "those five columns in that order, or a header with those names."
    )
