"""The class list and the bounding boxes that go with a folder of images."""

from __future__ import annotations

import math
import os
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Sequence

from tfbridge.errors import InputError
from tfbridge.tools.inputs.csv_layout import open_table
from tfbridge.tools.inputs.csv_rows import CsvOptions
from tfbridge.tools.inputs.decoding import numbered_lines

SIDES = "xmin", "ymin", "xmax", "ymax"
Box = tuple[float, ...]

_FILE_COLUMNS = "filename", "file", "path", "image", "imageid", "imagepath", "name"


def canonical(name: str) -> str:
    """Return a file's name with its accents composed, so that equal names compare equal.

    macOS stores accents decomposed, and editors do not. An ASCII locale leaves them as bytes.
    """
    decoded = name.encode(errors="surrogateescape").decode(errors="surrogateescape")
    return unicodedata.normalize("NFC", decoded)


def is_hidden(name: str) -> bool:
    """Return whether a folder is the operating system's or a tool's, and holds no images."""
    return name.startswith(".") or name == "__MACOSX"


def class_folders(directory: str) -> list[str]:
    """Return the sorted names of the class folders in a directory."""
    with os.scandir(directory) as entries:
        names = [entry.name for entry in entries if entry.is_dir() and not is_hidden(entry.name)]
    return sorted(map(canonical, names))


def read_classes(path: str, folders: Sequence[str], encoding: str | None) -> list[str]:
    """Return the class names in a list, in its order.

    Each line has a folder's name, which a space and a description may follow. A directory stands
    for the list of its own class folders.
    """
    if os.path.isdir(directory := os.path.expanduser(path)):
        names = class_folders(directory)
        if missing := sorted(set(folders).difference(names)):
            raise InputError(
                f"{path} has no folder for the class {missing[0]!r} ({len(missing)} in all). List "
                "all the classes in a file, and give it to every split with --classes."
            )
        return names
    classes: dict[str, int] = {}
    known = set(folders)
    for number, line in numbered_lines(path, encoding):
        name = canonical(line.strip())
        name = name.split()[0] if name not in known and name.split()[0] in known else name
        if name in classes:
            raise InputError(
                f"{path}: line {number}: {name!r} is on line {classes[name]} too. List it once."
            )
        classes[name] = number
    if missing := [folder for folder in folders if folder not in classes]:
        raise InputError(
            f"{path} does not list the folder {missing[0]!r} ({len(missing)} in all). Add each at "
            "the end, on a line of its own, so that the other labels stay."
        )
    if unused := [name for name in classes if name not in known]:
        warnings.warn(
            f"{path}: {len(unused)} class(es) have no folder and still take a label, such as "
            f"{unused[0]!r} on line {classes[unused[0]]}",
            stacklevel=3,
        )
    return list(classes)


def read_boxes(
    path: str, options: CsvOptions, images: Sequence[str], in_pixels: bool, skip_unmatched: bool
) -> tuple[dict[str, list[Box]], int]:
    """Return the boxes in a CSV file, and the number that are for images that are not here.

    Boxes are given as `SIDES`, under each image's path within the folder.
    """
    batches = open_table([path], options, needs_cells=True).rows(path)
    rows = (row for batch in batches for row in zip(batch.texts, batch.cells()))
    by_name = _by_any_name(images)
    boxes: dict[str, list[Box]] = defaultdict(list)
    columns: Sequence[int] = range(5)
    width, unknown = 5, []
    for number, (row, cells) in enumerate(rows, 1):
        fields = [cell.strip() for cell in cells]
        names = [re.sub(r"[\W_]", "", field.lower()) for field in fields]
        if not any(fields):
            continue
        file_column = next((name for name in _FILE_COLUMNS if name in names), None)
        if file_column and set(SIDES) <= set(names):
            columns, width = [names.index(name) for name in (file_column, *SIDES)], len(names)
            continue
        place = f"{path}: row {number}"
        if len(fields) < max(columns) + 1 or any(fields[width:]):
            raise _not_a_box(place, row)
        name, *sides = (fields[column] for column in columns)
        box = _checked_box(place, row, sides, in_pixels)
        matches = by_name.get(canonical(name).replace("\\", "/").removeprefix("./"), [])
        if len(matches) > 1:
            raise InputError(
                f"{place}: {name!r} could be {matches[0]} or {matches[1]}. Name it with its folder."
            )
        if matches:
            boxes[matches[0]].append(box)
        else:
            unknown.append(name)
    if not boxes:
        raise InputError(f"{path} names none of the images, such as {images[0]}")
    # One file may serve several splits. But an image without boxes may be one of those, misnamed.
    bare = next((image for image in images if image not in boxes), None)
    if unknown and bare and not skip_unmatched:
        raise InputError(
            f"{path}: {len(unknown):,} box(es) are for images that are not here, such as "
            f"{unknown[0]!r}, while images such as {bare} have none. Correct the names, or pass "
            "--skip-unmatched-boxes if those boxes are another split's."
        )
    return boxes, len(unknown)


def _by_any_name(images: Sequence[str]) -> dict[str, list[str]]:
    """Return the images that each path, file name or name without its ending could mean."""
    found = defaultdict(list)
    for image in images:
        path = canonical(image)
        name = os.path.basename(path)
        for alias in {path, name, os.path.splitext(name)[0]}:
            found[alias].append(image)
    return found


def _checked_box(place: str, row: str, sides: list[str], in_pixels: bool) -> Box:
    """Return a row's four sides as numbers, if they make a box in the given units."""
    if in_pixels and any(re.fullmatch(r"\d{1,3},\d{3}", side) for side in sides):
        raise InputError(f"{place}: a comma in {row[:80]!r} may mark thousands. Remove it.")
    try:
        box = xmin, ymin, xmax, ymax = tuple(float(side.replace(",", ".")) for side in sides)
    except ValueError:
        raise _not_a_box(place, row) from None
    if not (0 <= xmin <= xmax < math.inf and 0 <= ymin <= ymax < math.inf):
        raise InputError(f"{place}: expected 0 <= min <= max for x and y, found {row[:80]!r}")
    if max(box) > 1 and not in_pixels:
        raise InputError(
            f"{place}: expected fractions of the image, found {max(box):g}. For pixels, pass "
            "--box-units pixels."
        )
    return box


def _not_a_box(place: str, row: str) -> InputError:
    return InputError(
        f"{place}: expected filename, {', '.join(SIDES)}, found {row[:80]!r}. Use those five "
        "columns in that order, or a header with those names."
    )
