"""The interface that local paths and URLs share, so that no reader asks which it has."""

from __future__ import annotations

import abc
import resource
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, ClassVar, NamedTuple, TypeVar

from tfbridge.errors import CorruptRecordError

Result = TypeVar("Result")

CONNECTIONS = 32
CHUNK_BYTES, BUFFER_BYTES = 4 << 20, 1 << 16
# Threads only slow the opening of cached files. So a few are always opened in turn, and timed.
_LOT, _SLOW_LOT, _SLOW_SECONDS = 64, 4096, 2e-4


class Glimpse(NamedTuple):
    """A file's first bytes, and what else tells it from other versions."""

    head: bytes
    modified: int
    tail: bytes  # Of a remote file, its version instead.
    middle: bytes = b""  # Samples from between the ends of a local file.


class Location(str, abc.ABC):
    """The name of a file, directory or pattern, with the operations on it.

    `pinned` gives the file with its present `size` and `version`. Whatever is read through that
    is of that version, or raises `changed`.
    """

    is_remote: ClassVar[bool]  # Whether each operation is a round trip.
    size = 0
    version: Any = None

    @abc.abstractmethod
    def __truediv__(self, name: str) -> Location: ...

    @property
    @abc.abstractmethod
    def parent(self) -> Location: ...

    @property
    @abc.abstractmethod
    def is_pattern(self) -> bool:
        """Whether it is a glob, and not the name of one file or directory."""

    @abc.abstractmethod
    def is_dir(self) -> bool: ...

    @abc.abstractmethod
    def found(self) -> Location | None:
        """The file of this name, or None if there is none."""

    @abc.abstractmethod
    def pinned(self) -> Location:
        """The file with its size and version. Raises if there is none."""

    @abc.abstractmethod
    def matches(self) -> dict[Location, bool]:
        """What this glob matches, and whether each is a directory. Hidden files match no `*`."""

    @abc.abstractmethod
    def read_bytes(self) -> bytes: ...

    @abc.abstractmethod
    def write_bytes(self, data: bytes) -> None:
        """Replace the file's content, so that it appears whole or not at all."""

    @abc.abstractmethod
    def open(self, chunk_bytes: int = CHUNK_BYTES) -> BinaryIO:
        """A buffered file for reading mostly in order, at most `chunk_bytes` at a time."""

    @abc.abstractmethod
    def read_into(self, offset: int, into: memoryview) -> None:
        """Fill `into` from a pinned file. Any thread may call it."""

    @abc.abstractmethod
    def glimpse(self, head_bytes: int, tail_bytes: int) -> Glimpse:
        """Read a little of a pinned file, enough to tell it from other versions."""

    @abc.abstractmethod
    def descriptor(self) -> int:
        """A new descriptor of a pinned file, for the caller to close, or -1 if it can have none."""

    def check(self, descriptor: int) -> None:
        """Raise unless what was read through its `descriptor` is of the pinned version."""
        raise NotImplementedError

    def advise(self, offset: int, size: int) -> None:
        """Say that these bytes will be read soon."""

    def cached(self, cache: Any, identity: bytes) -> Location:
        """The same file, keeping any downloads in a `DiskCache`."""
        return self

    def evict(self, start: int, end: int) -> bool:
        """Drop any kept download of these bytes, which seem damaged. Say whether there was one."""
        return False

    def forget(self) -> None:
        """Drop what is remembered of where and what this is, so that a change is noticed."""

    def absolute(self) -> Location:
        return self

    def glob(self, pattern: str) -> dict[Location, bool]:
        """`matches` of a pattern below this directory."""
        return (self / pattern).matches()

    def entries(self) -> dict[Location, bool]:
        """What this directory holds that is not hidden, and whether each is a directory."""
        return self.glob("*")

    def is_file(self) -> bool:
        return self.found() is not None

    @property
    def reported(self) -> str:
        """The name as reports hold it, which can be passed back to tfbridge."""
        return self

    @property
    def parts(self) -> list[str]:
        return self.rstrip("/").split("/")

    @property
    def name(self) -> str:
        return self.parts[-1]

    def changed(self, size: int | None) -> CorruptRecordError:
        """The error for a pinned file that now has this size, or with None is gone."""
        return CorruptRecordError(
            f"{self} has changed since the dataset was created (it had {self.size} bytes, and "
            f"{'is gone' if size is None else f'has {size}'}). Create the dataset again once "
            "nothing writes to the file."
        )


def each(work: Callable[[Any], Result], items: Iterable[Any], at_once: bool) -> list[Result]:
    """`work` of each item. With `at_once`, on many threads, as suits waiting for a remote store."""
    if not at_once:
        return list(map(work, items))
    with ThreadPoolExecutor(CONNECTIONS, "tfbridge-open") as pool:
        return list(pool.map(work, items))


def each_as_suits(work: Callable[[Location], Result], paths: Sequence[Location]) -> list[Result]:
    """`work` of each path, on many threads for as long as their storage keeps us waiting."""
    if any_remote(paths):
        return each(work, paths, True)
    results: list[Result] = []
    is_slow = False
    while len(results) < len(paths):
        some = paths[len(results) : len(results) + (_SLOW_LOT if is_slow else _LOT)]
        begun, waits = time.monotonic(), _waits()
        results += each(work, some, is_slow)
        # A busy processor is slow too, but threads would not help.
        has_waited = time.monotonic() - begun > _SLOW_SECONDS * _LOT and _waits() - waits > _LOT / 2
        is_slow = has_waited and not is_slow
    return results


def _waits() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


def any_remote(paths: Sequence[Location]) -> bool:
    return any(path.is_remote for path in paths)
