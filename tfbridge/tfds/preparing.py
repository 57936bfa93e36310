"""Having TFDS prepare a dataset in one process, while the others wait.

They wait on a file lock, which needs no timeout: the system releases it if its holder is killed.
The locked file then says how the attempt ended: it holds the dataset's directory, or what failed.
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

_LOCK_IS_HELD = (errno.EACCES, errno.EAGAIN)
_MAX_ERROR_CHARACTERS = 500


def prepare(missing: Missing) -> Location:
    """Have TFDS prepare a dataset, or wait for the process that does. Return its directory."""
    if missing.root.is_remote:
        raise MissingDataError(f"{missing} Correct the name or path, or prepare it there first.")
    if importlib.util.find_spec("tensorflow_datasets") is None:
        raise MissingDataError(
            f"{missing} Correct the name or path, or to have it prepared, run "
            "`pip install tensorflow tensorflow-datasets importlib_resources`."
        )
    lock_file, has_lock = _open_lock_file(missing)
    with lock_file:
        if has_lock:
            return _run_tfds(missing, lock_file)
        return _wait_for_lock_holder(missing, lock_file)


def _wait_for_lock_holder(missing: Missing, lock_file: IO[bytes]) -> Location:
    print(f"tfbridge: waiting while {missing.reference} is prepared", file=sys.stderr)
    fcntl.lockf(lock_file, fcntl.LOCK_SH)
    outcome = os.fsdecode(lock_file.read())
    if os.path.isabs(outcome) and os.path.isfile(os.path.join(outcome, INFO_FILE)):
        return LocalPath(outcome)
    raise TFBridgeError(
        f"another process failed to prepare {missing.reference} in {missing.root}: "
        f"{outcome or 'it was killed'}. See its output, and run again."
    )


def _open_lock_file(missing: Missing) -> tuple[IO[bytes], bool]:
    """Return the open lock file, and whether this process got the lock.

    The lock is beside the data, so that hosts which share it prepare it once, or else on this host.
    """
    identity = f"{os.path.realpath(missing.root)}/{missing.reference}"
    digest = hashlib.sha256(os.fsencode(identity)).hexdigest()
    name = f".tfbridge-preparing-{digest[:16]}"
    try:
        os.makedirs(missing.root, exist_ok=True)
        descriptor = os.open(missing.root / name, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise MissingDataError(f"{missing} It cannot be prepared there: {error}") from None
    try:
        return _try_lock(descriptor)
    except OSError:  # That file system has no locks.
        local_path = os.path.join(tempfile.gettempdir(), f"{name}-{os.getuid()}")
        return _try_lock(os.open(local_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600))


def _try_lock(descriptor: int) -> tuple[IO[bytes], bool]:
    file = os.fdopen(descriptor, "r+b", buffering=0)
    try:
        # Not flock, which TFDS's own child processes would inherit and keep.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in _LOCK_IS_HELD:
            return file, False
        file.close()
        raise
    return file, True


def _run_tfds(missing: Missing, lock_file: IO[bytes]) -> Location:
    """Download and prepare the dataset, and leave the outcome for the processes that wait."""
    # This stays in the file only if the process dies before it can write another.
    _write_outcome(lock_file, f"process {os.getpid()} on {socket.gethostname()} was killed")
    try:
        import tensorflow_datasets as tfds

        hide_gpus()
        root = str(missing.root)
        builder = tfds.builder(str(missing.reference), data_dir=root, file_format="tfrecord")
        builder.download_and_prepare()
    except BaseException as error:
        one_line = " ".join(str(error).split())
        cause = f"{type(error).__name__}: {one_line[:_MAX_ERROR_CHARACTERS]}"
        _write_outcome(lock_file, cause)
        if not isinstance(error, Exception):
            raise
        message = f"{missing} TFDS failed to prepare it: {cause}"
        # By name, because importing TFDS may be what failed.
        if type(error).__name__ == "DatasetNotFoundError":
            raise MissingDataError(message) from error
        raise TFBridgeError(message) from error
    _write_outcome(lock_file, str(builder.data_dir))
    return LocalPath(builder.data_dir)


def _write_outcome(lock_file: IO[bytes], outcome: str) -> None:
    lock_file.seek(0)
    lock_file.truncate()
    lock_file.write(os.fsencode(outcome))
