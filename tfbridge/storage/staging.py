"""Writing a set of files so that it appears whole, or is plainly broken."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from tfbridge.errors import ArgumentError
from tfbridge.storage.overlap import Inputs
from tfbridge.storage.remote import Url, as_url

_UPLOADS = 4
_PLACEHOLDER = b"INCOMPLETE: tfbridge was stopped while naming this set. Run it again."


class OutputSet:
    """Files are written in a hidden directory, and get their names only in `publish`.

    Args:
        directory: where the set goes.
        name: tells this set's hidden directory from those of its neighbours.
        members: matches the paths, relative to `directory`, of this set and any stale version.
        inputs: what the caller reads, as the user named it. No output may touch it.
        depth: how many directories down the members are.
    """

    def __init__(
        self,
        directory: str,
        name: str,
        members: str,
        overwrite: bool,
        inputs: Sequence[str] = (),
        depth: int = 0,
    ) -> None:
        self.directory = os.path.abspath(os.path.expanduser(directory))
        self._members, self._depth = re.compile(members), depth
        self._overwrite, self._inputs = overwrite, Inputs(inputs)
        self._stage = os.path.join(self.directory, f".{name[:100]}.tfbridge-unfinished")
        self._lock: int | None = None
        self._stale()

    def check(self, names: Sequence[str]) -> None:
        """Refuse names that reading the inputs again would find."""
        for path in (os.path.join(self.directory, name) for name in names):
            if source := self._inputs.covering(path):
                raise ArgumentError(
                    f"the output {path} is matched by the input {source}, so it would be replaced "
                    "or read as input next time. Write to another directory."
                )

    def __enter__(self) -> OutputSet:
        os.makedirs(self._stage, exist_ok=True)
        self._lock = os.open(self._stage, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise ArgumentError(
                f"another process is writing the same files in {self.directory}; wait for it"
            ) from None
        except OSError:  # A file system without locks.
            pass
        for abandoned in os.scandir(self._stage):
            os.unlink(abandoned)
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock is not None:
            shutil.rmtree(self._stage, ignore_errors=True)
            os.close(self._lock)
            self._lock = None

    def staged(self, number: int | str) -> str:
        return os.path.join(self._stage, str(number))

    def publish(self, names: Sequence[str], holds_records: bool = True) -> list[str]:
        """Give `staged(0)`, `staged(1)`, ... these names, and remove what is stale.

        Many renames are not atomic, so the first file comes last. Until then its name holds text
        that every TFRecord reader refuses. A CSV reader would not, so there it is just missing.
        """
        self.check(names)
        stale, paths = self._stale(), [os.path.join(self.directory, name) for name in names]
        for path in paths:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        if holds_records:
            with open(self.staged("placeholder"), "wb") as placeholder:
                placeholder.write(_PLACEHOLDER)
            os.replace(placeholder.name, paths[0])
        for path in stale:
            if not (holds_records and path == paths[0]):
                os.unlink(path)
        for number in reversed(range(len(paths))):
            os.replace(self.staged(number), paths[number])
        for emptied in {os.path.dirname(path) for path in stale} - {self.directory}:
            with contextlib.suppress(OSError):
                os.rmdir(emptied)
        return paths

    def _stale(self) -> list[str]:
        found = self._existing("/".join("*" * (self._depth + 1)))
        names = sorted(filter(self._members.fullmatch, (self._relative(path) for path in found)))
        self.check(names)
        paths = [os.path.join(self.directory, name) for name in names]
        if paths and not self._overwrite:
            others = f" and {len(paths) - 1} more of its set" if len(paths) > 1 else ""
            raise ArgumentError(
                f"the output exists: {paths[0]}{others}. Replace it with --overwrite "
                "(overwrite=True), or write elsewhere."
            )
        return paths

    def _existing(self, pattern: str) -> list[str]:
        return glob.glob(os.path.join(glob.escape(self.directory), pattern))

    def _relative(self, path: str) -> str:
        return os.path.relpath(path, self.directory)


class RemoteOutputSet(OutputSet):
    """Files are written in the temporary directory, and uploaded in `publish`."""

    def __init__(
        self, url: Url, members: str, overwrite: bool, inputs: Sequence[str], depth: int
    ) -> None:
        if url.is_web:
            raise ArgumentError(f"cannot write to {url}: name a bucket or a local directory")
        self._url, self.directory = url, str(url).rstrip("/")
        self._members, self._depth = re.compile(members), depth
        self._overwrite, self._inputs = overwrite, Inputs(inputs)
        self._stale()

    def __enter__(self) -> OutputSet:
        self._stage = tempfile.mkdtemp(prefix="tfbridge-")
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._stage, ignore_errors=True)

    def publish(self, names: Sequence[str], holds_records: bool = True) -> list[str]:
        self.check(names)
        stale = [self._url / self._relative(path) for path in self._stale()]
        urls = [self._url / name for name in names]
        if holds_records:
            urls[0].write_bytes(_PLACEHOLDER)
        for url in stale:
            if not (holds_records and url == urls[0]):
                url.call(lambda fs, key: fs.rm_file(key))

        def upload(number: int) -> None:
            urls[number].call(lambda fs, key: fs.put_file(self.staged(number), key))

        with ThreadPoolExecutor(_UPLOADS) as pool:
            list(pool.map(upload, range(1, len(urls))))
        upload(0)
        return list(urls)

    def _existing(self, pattern: str) -> list[str]:
        return list(self._url.glob(pattern))

    def _relative(self, path: str) -> str:
        return path.removeprefix(f"{self.directory}/")


def output_set(
    directory: str, name: str, members: str, overwrite: bool, inputs: Sequence[str], depth: int = 0
) -> OutputSet:
    if url := as_url(directory):
        return RemoteOutputSet(url, members, overwrite, inputs, depth)
    return OutputSet(directory, name, members, overwrite, inputs, depth)


class ShardNames:
    """PREFIX-00000-of-00008SUFFIX, as Beam and TensorFlow name shards."""

    def __init__(self, prefix: str | os.PathLike[str], suffix: str) -> None:
        self.directory, self.stem = os.path.split(os.fspath(prefix))
        if not self.stem or self.stem.startswith(".") or "/" in suffix:
            example = os.path.join(self.directory, "train")
            raise ArgumentError(
                f"the output is the start of visible file names, such as {example}, not "
                f"{os.fspath(prefix)!r} with the suffix {suffix!r}"
            )
        self._suffix = suffix
        self.members = rf"{re.escape(self.stem)}-\d{{5,}}-of-\d{{5,}}{re.escape(suffix)}"

    def of(self, count: int) -> list[str]:
        return [f"{self.stem}-{n:05d}-of-{count:05d}{self._suffix}" for n in range(count)]

    def output_set(self, overwrite: bool, inputs: Sequence[str] = ()) -> OutputSet:
        return output_set(self.directory, self.stem + self._suffix, self.members, overwrite, inputs)
