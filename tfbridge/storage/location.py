"""The interface that local paths and URLs share, so that no reader asks which it has.

A pinned location carries the size and the version that its file had at one time. Whatever is read
through it is of that version, or else the read raises.
"""

from __future__ import annotations

import abc
import resource
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar, NamedTuple, TypeVar

from tfbridge.errors import CorruptRecordError

if TYPE_CHECKING:
    from tfbridge.storage.disk_cache import DiskCache

Item = TypeVar("Item")
Result = TypeVar("Result")

CONNECTIONS = 32
CHUNK_BYTES = 4 << 20
BUFFER_BYTES = 1 << 16

_NUM_TIMED_PATHS = 64
_NUM_THREADED_PATHS = 4096
_SLOW_SECONDS_PER_PATH = 2e-4


class FileSamples(NamedTuple):
    """A file's first bytes, and what else tells it from other versions."""

    head: bytes
    modified: int
    tail: bytes  # For a remote file, its version instead.
    middle: bytes = b""  # Samples from between the ends of a local file.


class Location(str, abc.ABC):
    """The name of a file, directory or glob, with the operations on it.

    Only a pinned one has a `size` and a `version`.
    """

    is_remote: ClassVar[bool]  # Whether each operation is a round trip.
    size = 0
    version: Any = None  # An int for a local file, and a str for a remote one.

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
        """Return the file of this name, or None if there is none."""

    @abc.abstractmethod
    def pinned(self) -> Location:
        """Return the file with its size and version. Raise if there is none."""

    @abc.abstractmethod
    def matches(self) -> dict[Location, bool]:
        """Return what this glob matches, and whether each is a directory.

        Hidden files match no `*`.
        """

    @abc.abstractmethod
    def read_bytes(self) -> bytes: ...

    @abc.abstractmethod
    def write_bytes(self, data: bytes) -> None:
        """Replace the file's content, so that it appears whole or not at all."""

    @abc.abstractmethod
    def open(self, chunk_bytes: int = CHUNK_BYTES) -> BinaryIO:
        """Open a buffered file for reading mostly in order, at most `chunk_bytes` at a time."""

    @abc.abstractmethod
    def read_into(self, offset: int, into: memoryview) -> None:
        """Fill `into` from a pinned file. Any thread may call it."""

    @abc.abstractmethod
    def read_samples(self, head_bytes: int, tail_bytes: int) -> FileSamples:
        """Read a little of a pinned file, enough to tell it from other versions."""

    @abc.abstractmethod
    def descriptor(self) -> int:
        """Open a pinned file. Return a descriptor for the caller to close, or -1 if remote."""

    def check(self, descriptor: int) -> None:
        """Raise unless what was read through its `descriptor` is of the pinned version."""
        raise NotImplementedError

    def advise(self, offset: int, size: int) -> None:
        """Tell the system that these bytes will be read soon."""

    def cached(self, cache: DiskCache | None, identity: bytes) -> Location:
        """Return the same file, with any downloads kept in `cache` under this `identity`."""
        return self

    def evict(self, start: int, end: int) -> bool:
        """Drop any cached download of these bytes, which seem damaged. Return whether one was."""
        return False

    def forget(self) -> None:
        """Drop any cached listing or redirect of this name, so that a change is noticed."""

    def absolute(self) -> Location:
        return self

    def glob(self, pattern: str) -> dict[Location, bool]:
        """Return the `matches` of a pattern below this directory."""
        return (self / pattern).matches()

    def entries(self) -> dict[Location, bool]:
        """Return what this directory holds that is not hidden, and whether each is a directory."""
        return self.glob("*")

    def is_file(self) -> bool:
        return self.found() is not None

    @property
    def reported(self) -> str:
        """The name to put in a report, which can be passed back to tfbridge."""
        return self

    @property
    def parts(self) -> list[str]:
        return self.rstrip("/").split("/")

    @property
    def name(self) -> str:
        return self.parts[-1]

    def changed(self, size: int | None) -> CorruptRecordError:
        """Return the error for a pinned file that has changed to this size, or for None is gone."""
        present_state = "is gone" if size is None else f"has {size}"
        return CorruptRecordError(
            f"{self} has changed since the dataset was created (it had {self.size} bytes, and "
            f"{present_state}). Create the dataset again once nothing writes to the file."
        )


def map_maybe_threaded(
    work: Callable[[Item], Result], items: Iterable[Item], at_once: bool
) -> list[Result]:
    """Apply `work` to each item. With `at_once`, use many threads, as suits a remote store."""
    if not at_once:
        return list(map(work, items))
    with ThreadPoolExecutor(CONNECTIONS, "tfbridge-open") as pool:
        return list(pool.map(work, items))


def map_threaded_if_slow(
    work: Callable[[Location], Result], paths: Sequence[Location]
) -> list[Result]:
    """Apply `work` to each path, on many threads for as long as their storage is slow.

    Threads only slow the opening of cached files. So a few local paths are done in turn, and timed.
    If they were slow, many are done on threads before the next few are timed.
    """
    if any_remote(paths):
        return map_maybe_threaded(work, paths, at_once=True)
    results: list[Result] = []
    while len(results) < len(paths):
        start_time = time.monotonic()
        waits_before = _count_waits()
        timed_paths = paths[len(results) : len(results) + _NUM_TIMED_PATHS]
        results += map_maybe_threaded(work, timed_paths, at_once=False)
        is_slow = time.monotonic() - start_time > _SLOW_SECONDS_PER_PATH * _NUM_TIMED_PATHS
        # A busy processor is slow too, but threads would not help.
        if is_slow and _count_waits() - waits_before > _NUM_TIMED_PATHS / 2:
            threaded_paths = paths[len(results) : len(results) + _NUM_THREADED_PATHS]
            results += map_maybe_threaded(work, threaded_paths, at_once=True)
    return results


def _count_waits() -> int:
    """Return how often this process has given up the processor to wait, as for a disk."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


def any_remote(paths: Sequence[Location]) -> bool:
    return any(path.is_remote for path in paths)
