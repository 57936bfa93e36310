"""Reading and writing the text indexes of DALI and `tfrecord`.

Such a file has a line for each record of one uncompressed shard, with its offset and its size.
"""

from __future__ import annotations

import os
import pathlib
from array import array
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tfbridge.arrays import Ints
from tfbridge.errors import ArgumentError, InputError, MissingDataError
from tfbridge.records.format import framing
from tfbridge.records.format.framing import HEADER, OVERHEAD
from tfbridge.records.format.shard import Shard
from tfbridge.records.sources.offset_index import OffsetIndex
from tfbridge.storage.discovery import Path
from tfbridge.storage.local import LocalPath
from tfbridge.tools.inputs.decoding import numbered_lines

_EXTENSIONS = (".idx", ".index", ".tfindex", ".IDX", ".INDEX", ".TFINDEX")
_MAX_DIGITS = 18  # Any such number fits in an int64.
# A few are enough, as loading compares every record's length with the index.
_HEADERS_CHECKED = 16
_HEADER_READ_BYTES = 4096


def check_suitable_for_text(shards: Sequence[Shard]) -> None:
    """Refuse shards that cannot have text indexes: compressed ones, or two of the same name."""
    for shard in shards:
        if shard.compression:
            raise ArgumentError(f"{shard.path} is compressed, and text indexes are for plain files")
    name_counts = Counter(os.path.basename(shard.path) for shard in shards)
    name, count = name_counts.most_common(1)[0]
    if count > 1:
        raise ArgumentError(f"{count} files are named {name}. Index one directory at a time.")


def read_text_index(directory: Path, shard: Shard) -> Ints:
    """Return the records' offsets and the shard's end, from its text index in `directory`.

    It raises `InputError` if that index does not fit the shard.
    """
    path = _find_text_index(directory, shard)
    offsets = array("q", [0])
    for number, line in numbered_lines(path):
        fields = line.split()
        is_two_numbers = len(fields) == 2 and all(
            field.isdecimal() and len(field) <= _MAX_DIGITS for field in fields
        )
        if not is_two_numbers or int(fields[0]) != offsets[-1] or int(fields[1]) < OVERHEAD:
            problem = f"line {number} should be {offsets[-1]} and a size, not {line[:40]!r}"
            raise _mismatch_error(path, shard, problem)
        offsets.append(offsets[-1] + int(fields[1]))
    if offsets[-1] != shard.size:
        problem = f"it covers {offsets[-1]} bytes, and the file has {shard.size}"
        raise _mismatch_error(path, shard, problem)
    _check_some_headers(path, shard, offsets)
    return np.frombuffer(offsets, np.int64)


def _find_text_index(directory: Path, shard: Shard) -> str:
    base = os.path.join(os.path.expanduser(directory), os.path.basename(shard.path))
    base_without_extension, _ = os.path.splitext(base)
    for stem in (base, base_without_extension):
        for extension in _EXTENSIONS:
            if os.path.isfile(stem + extension):
                return stem + extension
    raise MissingDataError(f"{base}.idx is missing. Leave out --from-text to scan the files.")


def _check_some_headers(path: str, shard: Shard, offsets: Sequence[int]) -> None:
    stride = len(offsets) // _HEADERS_CHECKED + 1
    with shard.open(_HEADER_READ_BYTES) as file:
        for record in range(0, len(offsets) - 1, stride):
            start = offsets[record]
            size = offsets[record + 1] - start
            file.seek(start)
            if file.read(HEADER.size) != framing.header_for(size - OVERHEAD):
                raise _mismatch_error(path, shard, f"no record of {size} bytes starts at {start}")


def _mismatch_error(path: str, shard: Shard, problem: str) -> InputError:
    return InputError(
        f"{path} is no index of {shard.path}: {problem}. Leave out --from-text to scan it."
    )


def write_text_indexes(
    directory: Path, shards: Sequence[Shard], index: OffsetIndex, overwrite: bool
) -> list[str]:
    """Write NAME.idx for each shard, and return the paths. It checks them all first."""
    folder = pathlib.Path(directory).expanduser()
    paths = [folder / f"{os.path.basename(shard.path)}.idx" for shard in shards]
    inputs = {os.path.realpath(shard.path) for shard in shards}
    for path, shard in zip(paths, shards):
        offsets = index.offsets(shard)
        if os.path.realpath(path) in inputs:
            raise ArgumentError(f"{path} is an input. Write the text indexes elsewhere.")
        if path.exists() and not overwrite and path.read_bytes() != _format_offsets(offsets):
            raise ArgumentError(f"{path} exists, and differs. Replace it with --overwrite.")
    for path, shard in zip(paths, shards):
        LocalPath(path).write_bytes(_format_offsets(index.offsets(shard)))
    return [str(path) for path in paths]


def _format_offsets(offsets: Ints) -> bytes:
    starts = offsets[:-1].tolist()
    sizes = np.diff(offsets).tolist()
    return "".join(map("{} {}\n".format, starts, sizes)).encode()
