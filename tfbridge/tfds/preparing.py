"""Having TFDS prepare a dataset in one process, while the others wait.

They wait on a file lock, which needs no timeout: the system releases it if its holder is killed.
The locked file then says how the attempt ended.
"""

from __future__ import annotations

import errno
import fcntl
import hashlib
import importlib.util
import os
import socket
import sys
import tempfile
from typing import IO

from tfbridge.errors import MissingDataError, TFBridgeError
from tfbridge.host.tensorflow_runtime import hide_gpus
from tfbridge.storage.local import LocalPath
from tfbridge.storage.location import Location
from tfbridge.tfds.info import INFO_FILE
from tfbridge.tfds.location import Missing

_BUSY = errno.EACCES, errno.EAGAIN


def prepare(missing: Missing) -> Location:
    """Have TFDS prepare a dataset, or wait for the process that does. Returns its directory."""
    if missing.root.is_remote:
        raise MissingDataError(f"{missing} Correct the name or path, or prepare it there first.")
    if importlib.util.find_spec("tensorflow_datasets") is None:
        raise MissingDataError(
            f"{missing} Correct the name or path, or to have it prepared, run "
            "`pip install tensorflow tensorflow-datasets importlib_resources`."
        )
    file, is_mine = _lock(missing)
    with file:
        if is_mine:
            return _attempt(missing, file)
        print(f"tfbridge: waiting while {missing.reference} is prepared", file=sys.stderr)
        fcntl.lockf(file, fcntl.LOCK_SH)
        outcome = os.fsdecode(file.read())
    if os.path.isabs(outcome) and os.path.isfile(os.path.join(outcome, INFO_FILE)):
        return LocalPath(outcome)
    raise TFBridgeError(
        f"another process failed to prepare {missing.reference} in {missing.root}: "
        f"{outcome or 'it was killed'}. See its output, and run again."
    )


def _lock(missing: Missing) -> tuple[IO[bytes], bool]:
    """Return the open lock file, and whether this process got the lock.

    The lock is beside the data, so that hosts which share it prepare it once, or else on this host.
    """
    identity = hashlib.sha256(os.fsencode(f"{os.path.realpath(missing.root)}/{missing.reference}"))
    name = f".tfbridge-preparing-{identity.hexdigest()[:16]}"
    try:
        os.makedirs(missing.root, exist_ok=True)
        descriptor = os.open(missing.root / name, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise MissingDataError(f"{missing} It cannot be prepared there: {error}") from None
    try:
        return _try_lock(descriptor)
    except OSError:
        local = os.path.join(tempfile.gettempdir(), f"{name}-{os.getuid()}")
        return _try_lock(os.open(local, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600))


def _try_lock(descriptor: int) -> tuple[IO[bytes], bool]:
    file = os.fdopen(descriptor, "r+b", buffering=0)
    try:
        # Not flock, which TFDS's own child processes would inherit and keep.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in _BUSY:
            return file, False
        file.close()
        raise
    return file, True


def _attempt(missing: Missing, file: IO[bytes]) -> Location:
    _report(file, f"process {os.getpid()} on {socket.gethostname()} was killed")
    try:
        import tensorflow_datasets as tfds

        hide_gpus()
        root = str(missing.root)
        builder = tfds.builder(str(missing.reference), data_dir=root, file_format="tfrecord")
        builder.download_and_prepare()
    except BaseException as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
        _report(file, cause)
        if isinstance(error, Exception):
            is_unknown = type(error).__name__ == "DatasetNotFoundError"
            kind = MissingDataError if is_unknown else TFBridgeError
            raise kind(f"{missing} TFDS failed to prepare it: {cause}") from error
        raise
    _report(file, str(builder.data_dir))
    return LocalPath(builder.data_dir)


def _report(file: IO[bytes], outcome: str) -> None:
    file.seek(0)
    file.truncate()
    file.write(os.fsencode(outcome))
