"""Which files are TFRecords, and what the others are, judged by their first bytes."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Mapping
from typing import Any

from tfbridge.errors import CorruptRecordError, place
from tfbridge.records.format import framing
from tfbridge.storage.discovery import Paths, find_files
from tfbridge.storage.location import Location

SNIFF_SIZE = 256

_FOREIGN = (
    (b"version https://git-lfs", "a Git LFS pointer. Fetch the data with `git lfs pull`"),
    (b"\x83\xafp\xd1\r\x88J?", "an ArrayRecord or Riegeli file. Convert it to TFRecord"),
    (b"PAR1", "a Parquet file. Convert it to TFRecord"),
    (b"PK\x03\x04", "a zip archive. Unpack it"),
    (b"BZh", "bzip2 data. Decompress it"),
    (b"\xfd7zXZ\x00", "xz data. Decompress it"),
    (b"\x28\xb5\x2f\xfd", "Zstandard data. Decompress it"),
    (b"\xff\xd8\xff", "a JPEG image. Store images in records with RecordWriter"),
    (b"\x89PNG", "a PNG image. Store images in records with RecordWriter"),
)


def find_shards(paths: Paths, storage_options: Mapping[str, Any] | None = None) -> list[Location]:
    """`find_files`, with a warning where a directory's marker or sidecar holds records."""
    return find_files(paths, storage_options, _warn_if_records)


def _warn_if_records(path: Location) -> None:
    if not os.path.isfile(path):  # Remote sidecars are not worth a request each.
        return
    with contextlib.suppress(OSError), path.open(framing.HEADER.size) as file:
        if framing.starts_with_header(file.read(framing.HEADER.size)):
            warnings.warn(
                f"{path} holds records but is named like a marker or sidecar, so it is "
                "passed over. To read it, name the files with a glob or a list.",
                stacklevel=2,
            )


def detect_compression(path: str, head: bytes) -> str | None:
    """Return "gzip", "zlib" or None."""
    # A record's length can begin like either magic number, so a valid header decides first.
    if framing.starts_with_header(head):
        return None
    if head.startswith(b"\x1f\x8b"):
        return "gzip"
    if len(head) >= 2 and head[0] & 0x8F == 8 and (head[0] << 8 | head[1]) % 31 == 0:
        if head[:2].isascii():  # Some text starts like zlib.
            refuse_foreign(path, head)
        return "zlib"
    refuse_foreign(path, head)
    return None


def refuse_foreign(path: str, head: bytes) -> None:
    """Raise if the bytes, which are no record header, are recognisably something else."""
    seeming = next((what for magic, what in _FOREIGN if head.startswith(magic)), None)
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if seeming is None and text.startswith((b"<!doctype", b"<html", b"<?xml")):
        seeming = "an HTML or XML page, perhaps from a failed download. Download it again"
    if seeming is None and len(head) > 8 and _is_text(head):
        seeming = f"text, starting {head[:24]!r}. Remove it"
    if seeming is not None:
        raise CorruptRecordError(
            f"{place(path, 0, 0)}: expected a TFRecord file, found what seems to be {seeming}, "
            "or name only the shards with a glob."
        )


def _is_text(head: bytes) -> bool:
    has_utf16_mark = head.startswith((b"\xff\xfe", b"\xfe\xff"))
    return has_utf16_mark or all(byte >= 0x20 or byte in b"\t\r\n" for byte in head)
