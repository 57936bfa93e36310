"""Reading the names of classes from a dataset's label files."""

from __future__ import annotations

import io

from tfbridge.errors import CorruptRecordError
from tfbridge.storage.location import Location
from tfbridge.tfds.features import KeyPath


def find_feature_file(directory: Location, path: KeyPath, ending: str) -> Location | None:
    """Return the file in which TFDS keeps some metadata of a feature, or None if there is none.

    A slash in a name may be part of that name, or may come from nesting. Both are tried.
    """
    fully_nested = "/".join(path).split("/")
    for names in (path, fully_nested):
        stem = "-".join(name.replace("/", ".") for name in names)
        file = directory / f"{stem}.{ending}"
        if file.is_file():
            return file
    return None


def read_names(directory: Location, path: KeyPath, count: int | None) -> list[str] | None:
    """Return the class names of the feature at `path`, or None if the dataset has no list.

    There must be `count` of them, if that is given.
    """
    file = find_feature_file(directory, path, "labels.txt")
    if file is None:
        return None
    advice = "Copy the file again, or prepare the dataset anew."
    try:
        lines = list(io.TextIOWrapper(io.BytesIO(file.read_bytes()), "utf-8-sig"))
    except UnicodeDecodeError as error:
        raise CorruptRecordError(f"{file}: expected UTF-8 text ({error}). {advice}") from None
    names = [line.strip() for line in lines if line.strip()]
    if count is not None and len(names) != count:
        raise CorruptRecordError(f"{file}: expected {count} names, found {len(names)}. {advice}")
    return names
