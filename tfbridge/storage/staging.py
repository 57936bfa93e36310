"""Writing a set of files so that it appears whole, or is plainly broken."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tfbridge.errors import ArgumentError, StorageError
from tfbridge.storage import locks
from tfbridge.storage.discovery import Path, locate, shard_names
from tfbridge.storage.local import LocalPath
from tfbridge.storage.location import Location
from tfbridge.storage.mounts import Abilities, abilities, temporary_name
from tfbridge.storage.overlap import Inputs
from tfbridge.storage.sink import Sink

_UPLOADS = 4
_PLACEHOLDER = b"INCOMPLETE: tfbridge was stopped while naming this set. Run it again."


class OutputSet:
    """Local files that are written in a hidden directory, and get their names in `publish`.

    Where nothing can be renamed, they are written in the temporary directory, and copied.
    Subclasses for other stores replace `_try_writing`, `_existing`, `_remove` and `_place`.

    Args:
        directory: where the set goes.
        name: tells this set's hidden directory from those of its neighbours.
        members: matches the paths, relative to `directory`, of this set and any stale version.
        overwrite: whether a stale version may be replaced.
        inputs: what the caller reads, as the user named it. No output may touch it.
        depth: how many directories down the members are.
    """

    def __init__(
        self,
        directory: Location,
        name: str,
        members: str,
        overwrite: bool,
        inputs: Sequence[str] = (),
        depth: int = 0,
    ) -> None:
        self.directory, self._members, self._depth = directory, re.compile(members), depth
        self._overwrite, self._inputs = overwrite, Inputs(inputs)
        self._stage: str = directory / f".{name[:100]}.tfbridge-unfinished"
        self._held = contextlib.ExitStack()
        self._abilities = Abilities(can_append=True, can_rename=True, can_remove=True)
        self._stale()

    def check(self, names: Sequence[str]) -> None:
        """Refuse names that reading the inputs again would find."""
        for path in (self.directory / name for name in names):
            if source := self._inputs.covering(path):
                raise ArgumentError(
                    f"the output {path} is matched by the input {source}, so it would be replaced "
                    "or read as input next time. Write to another directory."
                )

    def __enter__(self) -> OutputSet:
        self._abilities = self._try_writing()
        if not self._abilities.can_remove and (stale := self._stale()):
            self._abilities.require_removal(self.directory / stale[0])
        if not self._abilities.can_rename:
            self._stage = self._temporary_directory
            return self
        try:
            self._held.enter_context(locks.claim(self._stage, locks.open_directory))
        except BlockingIOError:
            raise ArgumentError(
                f"another process is writing the same files in {self.directory}; wait for it"
            ) from None
        except OSError:  # A file system without locks.
            os.makedirs(self._stage, exist_ok=True)
        self._held.callback(shutil.rmtree, self._stage, ignore_errors=True)
        for abandoned in os.scandir(self._stage):
            os.unlink(abandoned)
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def staged(self, number: int | str) -> str:
        """Where to write a file until it is published."""
        return os.path.join(self._stage, str(number))

    def sink(self, number: int, compression: str | None, buffer: int = 1 << 20) -> Sink:
        """A writer of `staged(number)`, which holds the file no longer than this set is open."""
        sink = Sink(self.staged(number), compression, buffer)
        self._held.callback(sink.abandon)
        return sink

    def scratch(self, name: str) -> str:
        """Where to keep a working file, which is appended to and read, and never published."""
        is_beside = self._abilities.can_append
        return os.path.join(self._stage if is_beside else self._temporary_directory, name)

    def publish(self, names: Sequence[str], holds_records: bool = True) -> list[str]:
        """Give `staged(0)`, `staged(1)`, ... these names, and remove what is stale.

        Many renames are not atomic, so the first file comes last. Until then its name holds text
        that every TFRecord reader refuses. A CSV reader would not, so there it is just missing.
        """
        self.check(names)
        stale = self._stale()
        moves = [(self.staged(number), self.directory / name) for number, name in enumerate(names)]
        if holds_records and self._abilities.can_remove:
            with open(self.staged("placeholder"), "wb") as placeholder:
                placeholder.write(_PLACEHOLDER)
            self._place([(placeholder.name, moves[0][1])])
            stale = [name for name in stale if name != names[0]]
        self._remove([self.directory / name for name in stale])
        self._place(moves[1:])
        self._place(moves[:1])
        return [path.reported for _, path in moves]

    @functools.cached_property
    def _temporary_directory(self) -> str:
        directory = tempfile.mkdtemp(prefix="tfbridge-")
        self._held.callback(shutil.rmtree, directory, ignore_errors=True)
        return directory

    def _try_writing(self) -> Abilities:
        """Find out before the work what the destination refuses."""
        os.makedirs(self.directory, exist_ok=True)
        return abilities(self.directory)

    def _stale(self) -> list[str]:
        found = ("/".join(path.split("/")[-1 - self._depth :]) for path in self._existing())
        names = sorted(filter(self._members.fullmatch, found))
        self.check(names)
        if names and not self._overwrite:
            others = f" and {len(names) - 1} more of its set" if len(names) > 1 else ""
            raise ArgumentError(
                f"the output exists: {self.directory / names[0]}{others}. Replace it with "
                "--overwrite (overwrite=True), or write elsewhere."
            )
        return names

    def _existing(self) -> Sequence[str]:
        return list(self.directory.glob("/".join("*" * (self._depth + 1))))

    def _remove(self, paths: Sequence[Any]) -> None:
        for path in paths:
            os.unlink(path)
        for emptied in {path.parent for path in paths} - {self.directory}:
            with contextlib.suppress(OSError):
                os.rmdir(emptied)

    def _place(self, moves: Sequence[tuple[str, Any]]) -> None:
        for staged, path in moves:
            os.makedirs(path.parent, exist_ok=True)
            self._abilities.place(staged, path)


class _UploadedSet(OutputSet):
    """Files that are written in the temporary directory, and uploaded in `publish`."""

    def _try_writing(self) -> Abilities:
        trial = self.directory / temporary_name("trial")
        trial.write_bytes(b"")
        try:
            self._remove([trial])
        except StorageError as error:
            if error.is_transient:
                raise
            return Abilities(can_append=False, can_rename=False, can_remove=False)
        return Abilities(can_append=False, can_rename=False, can_remove=True)

    def _remove(self, paths: Sequence[Any]) -> None:
        for url in paths:
            url.call(lambda fs, key: fs.rm_file(key))

    def _place(self, moves: Sequence[tuple[str, Any]]) -> None:
        def upload(move: tuple[str, Any]) -> None:
            move[1].call(lambda fs, key: fs.put_file(move[0], key))

        with ThreadPoolExecutor(_UPLOADS) as pool:
            list(pool.map(upload, moves))


def output_set(
    directory: Path, name: str, members: str, overwrite: bool, inputs: Sequence[str], depth: int = 0
) -> OutputSet:
    """The `OutputSet` for a local directory or a bucket."""
    place = locate(directory)
    if not place.is_remote:
        return OutputSet(LocalPath(os.path.abspath(place)), name, members, overwrite, inputs, depth)
    if getattr(place, "is_web", False):
        raise ArgumentError(f"cannot write to {place}: name a bucket or a local directory")
    return _UploadedSet(place, name, members, overwrite, inputs, depth)


class ShardNames:
    """The names PREFIX-00000-of-00008SUFFIX and on, as Beam and TensorFlow give them to shards."""

    def __init__(self, prefix: Path, suffix: str) -> None:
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
        return list(shard_names(self.stem, count, self._suffix))

    def output_set(self, overwrite: bool, inputs: Sequence[str] = ()) -> OutputSet:
        return output_set(self.directory, self.stem + self._suffix, self.members, overwrite, inputs)
