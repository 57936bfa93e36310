"""Writing a set of files so that it appears whole, or is plainly broken.

The files are first staged: written out of sight, under numbers. Then they are published: moved to
their names. A stale file is one that an earlier run left of the same set. Other processes deliver
their files for a set to its *inbox*, a hidden directory at the destination.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

from tfbridge.errors import ArgumentError, StorageError, TFBridgeError
from tfbridge.storage import locks
from tfbridge.storage.discovery import Path, locate, shard_names
from tfbridge.storage.local import LocalPath
from tfbridge.storage.location import Location
from tfbridge.storage.mounts import Abilities, probe_abilities, temporary_name
from tfbridge.storage.overlap import Inputs
from tfbridge.storage.remote import Url
from tfbridge.storage.sink import Sink

_UPLOAD_THREADS = 4
_MAX_NAME_CHARACTERS = 100  # Of a set's name, in that of its hidden directory.
_INBOX_MARKER = "inbox"  # A bucket has no empty directories.
_PLACEHOLDER = b"INCOMPLETE: tfbridge was stopped while naming this set. Run it again."


class OutputSet:
    """Local files that are written in a hidden directory, and get their names in `publish`.

    Where nothing can be renamed, they are written in the temporary directory, and copied.
    Subclasses for other stores replace the methods that probe, list, remove and place files.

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
        self.directory = directory
        self._members = re.compile(members)
        self._depth = depth
        self._overwrite = overwrite
        self._inputs = Inputs(inputs)
        self._hidden = directory / f".{name[:_MAX_NAME_CHARACTERS]}.tfbridge-unfinished"
        self._stage: str = self._hidden  # The directory of the staged files.
        self._held = contextlib.ExitStack()  # What `__exit__` releases.
        self._abilities = Abilities(can_append=True, can_rename=True, can_remove=True)
        self._find_stale()  # To raise before any work is done.

    def check(self, names: Sequence[str]) -> None:
        """Raise if reading the inputs again would find an output of one of these names."""
        for name in names:
            path = self.directory / name
            if source := self._inputs.find_matching_input(path):
                raise ArgumentError(
                    f"the output {path} is matched by the input {source}, so it would be replaced "
                    "or read as input next time. Write to another directory."
                )

    def __enter__(self) -> OutputSet:
        self._abilities = self._probe_destination()
        if not self._abilities.can_remove:
            stale = self._find_stale()
            if stale:
                self._abilities.require_removal(self.directory / stale[0])
        if self._abilities.can_rename:
            self._take_hidden_directory()
        else:
            self._stage = self._temporary_directory
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def staged(self, number: int | str) -> str:
        """Return the path at which to write a file until it is published."""
        return os.path.join(self._stage, str(number))

    def sink(self, number: int, compression: str | None, buffer: int = 1 << 20) -> Sink:
        """Return a writer of `staged(number)`, whose file is closed at the latest with this set."""
        sink = Sink(self.staged(number), compression, buffer)
        self._held.callback(sink.abandon)
        return sink

    def scratch(self, name: str) -> str:
        """Return a path for a working file, which is appended to and read, and never published."""
        if self._abilities.can_append:
            return os.path.join(self._stage, name)
        return os.path.join(self._temporary_directory, name)

    def open_inbox(self) -> str:
        """Create an inbox, which lasts as long as this set is open. Return its name."""
        if not self._abilities.can_remove:
            raise StorageError(
                f"ranks pass their shards through hidden files in {self.directory}, and files "
                "there cannot be removed. Allow that, or give each rank a prefix of its own."
            )
        if not self._abilities.can_rename:  # Otherwise the hidden directory is ours already.
            self.remove_tree(self._hidden)
            self._held.callback(self.remove_tree, self._hidden)
        # A rank of an earlier job may still be running, and must not deliver to this one.
        name = uuid.uuid4().hex
        (self._hidden / name / _INBOX_MARKER).write_bytes(b"")
        return name

    def find_inbox(self, name: str) -> Location | None:
        """Return the inbox that any process has opened for this set, or None if it is not here."""
        inbox = self._hidden / name
        if (inbox / _INBOX_MARKER).is_file():
            return inbox
        return None

    def remove_tree(self, directory: Location) -> None:
        """Remove a hidden directory at the destination, as far as that can be done."""
        shutil.rmtree(directory, ignore_errors=True)

    def publish(
        self, names: Sequence[str], holds_records: bool = True, delivered: Sequence[Location] = ()
    ) -> list[str]:
        """Give `staged(0)`, `staged(1)`, ... these names, remove what is stale, and return paths.

        `delivered` are files in the inbox, which are then published in place of the staged ones.

        Many renames are not atomic, so the first file comes last. Until then its name holds text
        that every TFRecord reader refuses. A CSV reader would not, so without `holds_records` the
        file is just missing.
        """
        self.check(names)
        stale = self._find_stale()
        paths = [self.directory / name for name in names]
        sources: Sequence[str] = delivered or [self.staged(number) for number in range(len(paths))]
        moves = list(zip(sources, paths))
        has_placeholder = holds_records and self._abilities.can_remove
        removes_last = has_placeholder and set(stale).isdisjoint(names)
        if has_placeholder:
            with open(self.staged("placeholder"), "wb") as placeholder:
                placeholder.write(_PLACEHOLDER)
            self._place([(placeholder.name, paths[0])])
            stale = [name for name in stale if name != names[0]]
        stale_paths = [self.directory / name for name in stale]
        if removes_last:  # With other names, the old set can stay whole while the new one comes.
            self._place(moves[1:])
            self._remove(stale_paths)
        else:
            self._remove(stale_paths)
            self._place(moves[1:])
        self._place(moves[:1])
        return [path.reported for path in paths]

    @functools.cached_property
    def _temporary_directory(self) -> str:
        directory = tempfile.mkdtemp(prefix="tfbridge-")
        self._held.callback(shutil.rmtree, directory, ignore_errors=True)
        return directory

    def _take_hidden_directory(self) -> None:
        """Create and lock the hidden directory, and clear what a killed run left in it."""
        try:
            self._held.enter_context(locks.acquire(self._stage, locks.open_directory))
        except BlockingIOError:
            raise ArgumentError(
                f"another process is writing the same files in {self.directory}. Wait for it. For "
                "ranks to write one set together, give each a ShardedWriter with group=."
            ) from None
        except OSError:  # A file system without locks.
            os.makedirs(self._stage, exist_ok=True)
        self._held.callback(shutil.rmtree, self._stage, ignore_errors=True)
        for abandoned in os.scandir(self._stage):
            if abandoned.is_dir(follow_symlinks=False):  # An inbox.
                shutil.rmtree(abandoned, ignore_errors=True)
            else:
                os.unlink(abandoned)

    def _probe_destination(self) -> Abilities:
        """Find out, before any work is done, what the destination allows."""
        os.makedirs(self.directory, exist_ok=True)
        return probe_abilities(self.directory)

    def _find_stale(self) -> list[str]:
        """Return the names of the stale files. Raise if there are any that may not be replaced."""
        num_parts = self._depth + 1
        existing = ("/".join(path.split("/")[-num_parts:]) for path in self._existing())
        names = sorted(filter(self._members.fullmatch, existing))
        self.check(names)
        if names and not self._overwrite:
            others = ""
            if len(names) > 1:
                others = f" and {len(names) - 1} more of its set"
            raise ArgumentError(
                f"the output exists: {self.directory / names[0]}{others}. Replace it with "
                "--overwrite (overwrite=True), or write elsewhere."
            )
        return names

    def _existing(self) -> Sequence[str]:
        """Return the paths at the destination that are as deep as this set's files."""
        return list(self.directory.glob("*/" * self._depth + "*"))

    def _remove(self, paths: Sequence[Location]) -> None:
        """Remove these files, and the subdirectories that this leaves empty."""
        for path in paths:
            os.unlink(path)
        for subdirectory in {path.parent for path in paths} - {self.directory}:
            with contextlib.suppress(OSError):
                os.rmdir(subdirectory)

    def _place(self, moves: Sequence[tuple[str, Location]]) -> None:
        """Move each staged file to its path."""
        for staged, path in moves:
            os.makedirs(path.parent, exist_ok=True)
            self._abilities.move_into_place(staged, path)


class _UploadedSet(OutputSet):
    """Files that are written in the temporary directory, and uploaded in `publish`."""

    def _probe_destination(self) -> Abilities:
        trial = self.directory / temporary_name("trial")
        trial.write_bytes(b"")
        try:
            self._remove([trial])
        except StorageError as error:
            if error.is_transient:
                raise
            return Abilities(can_append=False, can_rename=False, can_remove=False)
        return Abilities(can_append=False, can_rename=False, can_remove=True)

    def remove_tree(self, directory: Location) -> None:
        def remove_all(fs: Any, key: str) -> None:
            for path in fs.find(key):
                with contextlib.suppress(FileNotFoundError):  # Another rank was quicker.
                    fs.rm_file(path)

        with contextlib.suppress(TFBridgeError):
            cast(Url, directory).call(remove_all)

    def _remove(self, paths: Sequence[Location]) -> None:
        for url in paths:
            cast(Url, url).call(lambda fs, key: fs.rm_file(key))

    def _place(self, moves: Sequence[tuple[str, Location]]) -> None:
        def upload(move: tuple[str, Location]) -> None:
            source, url = move
            if isinstance(source, Url):  # The store copies it, with no download.
                source_key = source.call(lambda _, key: key)
                cast(Url, url).call(lambda fs, key: fs.cp_file(source_key, key))
            else:
                cast(Url, url).call(lambda fs, key: fs.put_file(source, key))

        with ThreadPoolExecutor(_UPLOAD_THREADS) as pool:
            list(pool.map(upload, moves))


def output_set(
    directory: Path, name: str, members: str, overwrite: bool, inputs: Sequence[str], depth: int = 0
) -> OutputSet:
    """Return the `OutputSet` for a local directory or a bucket. The arguments are that class's."""
    location = output_directory(directory)
    set_class = _UploadedSet if location.is_remote else OutputSet
    return set_class(location, name, members, overwrite, inputs, depth)


def output_directory(directory: Path) -> Location:
    """Return a directory as a URL or an absolute path. Raise if nothing can be written there."""
    location = locate(directory)
    if not isinstance(location, Url):
        return LocalPath(os.path.abspath(location))
    if location.is_web:
        raise ArgumentError(f"cannot write to {location}: name a bucket or a local directory")
    return location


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
        self.path = os.fspath(prefix) + suffix  # Stands for the set, whatever its number of shards.
        # A regular expression that matches the names, for any number of shards.
        self.members = rf"{re.escape(self.stem)}-\d{{5,}}-of-\d{{5,}}{re.escape(suffix)}"

    def of(self, count: int) -> list[str]:
        """Return the names of `count` shards."""
        return list(shard_names(self.stem, count, self._suffix))

    def output_set(self, overwrite: bool, inputs: Sequence[str] = ()) -> OutputSet:
        """Return the `OutputSet` that writes shards of these names."""
        return output_set(self.directory, self.stem + self._suffix, self.members, overwrite, inputs)
