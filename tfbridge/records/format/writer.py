"""Writing a file that appears whole or not at all."""

from __future__ import annotations

import contextlib
import os
import uuid
import warnings
import weakref
import zlib
from collections.abc import Mapping
from typing import Any, BinaryIO

from tfbridge.errors import ArgumentError
from tfbridge.example.encode import encode_example
from tfbridge.records.format import framing
from tfbridge.storage.compression import WINDOW_BITS, checked_compression
from tfbridge.storage.remote import as_url


def temporary_name(path: str) -> str:
    """A hidden sibling, so that directories and globs pass over it and a rename is atomic."""
    directory, name = os.path.split(path)
    return os.path.join(directory, f".{name[:48]}.{uuid.uuid4().hex}.tmp")


def framed(record: bytes | Mapping[str, Any]) -> bytes:
    if isinstance(record, Mapping):
        payload = encode_example(record)
    elif isinstance(record, (bytes, bytearray, memoryview)):
        payload = bytes(record)
    else:
        raise ArgumentError(
            f"a record is bytes or a mapping of features, not {type(record).__name__}"
        )
    return framing.header_for(len(payload)) + payload + framing.footer_for(payload)


class RecordWriter:
    """Writes one TFRecord file, which takes its name only when the writer closes cleanly.

    Until then, and for good if the `with` block raises, an older file of that name stays as it is.
    """

    def __init__(self, path: str | os.PathLike[str], compression: str | None = None) -> None:
        compression = checked_compression(compression)
        self._path = os.path.realpath(os.path.expanduser(path))
        if "://" in os.fspath(path) or (
            os.path.exists(self._path) and not os.path.isfile(self._path)
        ):
            raise ArgumentError(
                f"cannot write to {as_url(path) or os.fspath(path)}: name a regular local file"
            )
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        self._compressor = zlib.compressobj(wbits=WINDOW_BITS[compression]) if compression else None
        self._temporary = temporary_name(self._path)
        self._file = open(self._temporary, "xb")  # noqa: SIM115
        self._failed = False
        self._unclosed = weakref.finalize(
            self, _abandon, self._file, self._temporary, self._path, os.getpid()
        )

    def write(self, record: bytes | Mapping[str, Any]) -> None:
        """Append a payload, or a mapping encoded as an Example."""
        if self._file.closed:
            raise ArgumentError(f"cannot write to {self._path}: the writer is closed")
        frame = framed(record)
        try:
            self._file.write(self._compressor.compress(frame) if self._compressor else frame)
        except BaseException:
            self._discard()  # Part of a frame may be out, so no later close may publish the file.
            raise

    def close(self) -> None:
        """Flush the file to disk and give it its name."""
        if self._failed:
            raise ArgumentError(f"{self._path} was not written, because of an earlier error")
        if self._file.closed:
            return
        try:
            if self._compressor:
                self._file.write(self._compressor.flush())
            self._file.flush()
            os.fsync(self._file.fileno())
            self._file.close()
            os.replace(self._temporary, self._path)
        except BaseException:
            self._discard()
            raise
        self._unclosed.detach()

    def __enter__(self) -> RecordWriter:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self._discard()

    def _discard(self) -> None:
        if self._unclosed.detach():
            self._failed = True
            _remove(self._file, self._temporary)


def _remove(file: BinaryIO, temporary: str) -> None:
    with contextlib.suppress(OSError):
        file.close()
    with contextlib.suppress(OSError):
        os.unlink(temporary)


def _abandon(file: BinaryIO, temporary: str, path: str, owner: int) -> None:
    if os.getpid() == owner:
        _remove(file, temporary)
        warnings.warn(
            f"{path} was not written, because its RecordWriter was never closed. "
            "Use the writer in a `with` block, or call close().",
            stacklevel=1,
        )
