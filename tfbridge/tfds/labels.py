"""Reading the names of classes from a dataset's label files."""

from __future__ import annotations

import io

from tfbridge.errors import CorruptRecordError
from tfbridge.storage.location import Location


def label_file(directory: Location, path: tuple[str, ...], ending: str = "labels.txt") -> Location:
    """Return the file in which TFDS keeps a feature's class names, or its other metadata."""
    return directory / f"{'-'.join(name.replace('/', '.') for name in path)}.{ending}"


def read_names(directory: Location, path: tuple[str, ...], count: int | None) -> list[str] | None:
    """Return the class names of the feature at `path`, or None if the dataset has no list."""
    files = label_file(directory, path), label_file(directory, tuple("/".join(path).split("/")))
    file = next((file for file in files if file.is_file()), None)
    if file is None:
        return None
    advice = "Copy the file again, or prepare the dataset anew."
    try:
        lines = list(io.TextIOWrapper(io.BytesIO(file.read_bytes()), "utf-8-sig"))
    except UnicodeDecodeError as error:
        raise CorruptRecordError(f"{file}: expected UTF-8 text ({error}). {advice}") from None
    names = [line.strip() for line in lines if line.strip()]
    if count not in (None, len(names)):
        raise CorruptRecordError(f"{file}: expected {count} names, found {len(names)}. {advice}")
    return names
