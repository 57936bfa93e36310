"""Letting a DataLoader's workers call objects in the process that started them.

Only that process knows how far the loop has got, and only it has the process group. PyTorch gives a
dataset no call there, so a thread answers the workers for as long as the DataLoader's iterator
lives. They ask a few questions in each pass, and none for each batch.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import sys
import threading
import uuid
import weakref
from collections.abc import Iterator
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Listener
from typing import Any, NamedTuple, cast

from torch.utils.data import get_worker_info

from tfbridge.host import upstream

_BACKLOG = 128
_JOIN_SECONDS = 1

_links: weakref.WeakKeyDictionary[object, WorkerLink] = weakref.WeakKeyDictionary()
# Held during each call. A fork waits for it, or the child might inherit a lock that the call holds.
_call_lock = threading.Lock()
_is_enabled = contextvars.ContextVar("is_enabled", default=True)


class Proxy(NamedTuple):
    """A worker's handle on an object that a `WorkerLink` serves."""

    address: str
    authkey: bytes
    object_id: int

    def call(self, method: str, *arguments: object) -> Any:
        """Run a method of the object, and return its result or raise its error."""
        with Client(self.address, authkey=self.authkey) as connection:
            connection.send((self.object_id, method, arguments))
            result = connection.recv()
        if isinstance(result, Exception):
            raise result
        return result


class WorkerLink:
    """The server for the workers of one DataLoader iterator."""

    def __init__(self, iterator: object) -> None:
        self._iterator = weakref.ref(iterator)
        self._requests: dict[int, object] | None = None
        self._served: list[object] = []
        self._authkey = os.urandom(16)
        self._pid = os.getpid()
        self.is_closed = False
        address = None
        if sys.platform == "linux":
            # An abstract address needs no writable directory, and leaves no file behind.
            address = f"\0tfbridge-{uuid.uuid4().hex}"
        self._listener = Listener(address, backlog=_BACKLOG, authkey=self._authkey)
        self._address = cast(str, self._listener.address)  # The path of a Unix socket.
        self._thread = threading.Thread(target=self._answer_all, name="worker-link", daemon=True)
        self._thread.start()
        weakref.finalize(iterator, self._close)

    def serve(self, target: object) -> Proxy:
        """Let the workers call the methods of `target`, which then run on this link's thread."""
        self._served.append(target)
        return Proxy(self._address, self._authkey, len(self._served) - 1)

    def pending_requests(self) -> dict[int, object] | None:
        """Return the requests of the iterator's latest pass, also once the iterator is gone."""
        iterator = self._iterator()
        if iterator is not None:
            self._requests = upstream.pending_requests(iterator)
        return self._requests

    def _answer_all(self) -> None:
        with self._listener:
            while not self.is_closed:
                # A worker may be killed in the middle of a call.
                with contextlib.suppress(OSError, EOFError, AuthenticationError):
                    self._answer_one()

    def _answer_one(self) -> None:
        with self._listener.accept() as connection:
            object_id, method, arguments = connection.recv()
            try:
                with _call_lock:
                    result = getattr(self._served[object_id], method)(*arguments)
            except Exception as error:
                result = error
            connection.send(result)

    def _close(self) -> None:
        """Stop the thread once the iterator is gone. In a forked child, do nothing."""
        if os.getpid() != self._pid:
            return
        self.is_closed = True
        with contextlib.suppress(OSError):
            Client(self._address).close()  # This wakes the thread.
        # A thread that is inside torch while Python exits would abort the process.
        if threading.current_thread() is not self._thread:
            self._thread.join(_JOIN_SECONDS)
        if self._requests:  # Keep their numbers, but free the batches that came back.
            self._requests.update(dict.fromkeys(self._requests))


def starting_link() -> WorkerLink | None:
    """Return the link of the DataLoader that is starting a worker in this thread, if any is."""
    if not _is_enabled.get() or get_worker_info() is not None:
        return None
    iterator = upstream.starting_iterator()
    if iterator is None:
        return None
    if iterator not in _links:
        _links[iterator] = WorkerLink(iterator)
    return _links[iterator]


@contextlib.contextmanager
def without_links() -> Iterator[None]:
    """Create no links within a block, for DataLoaders whose workers have nothing to ask."""
    token = _is_enabled.set(False)
    try:
        yield
    finally:
        _is_enabled.reset(token)


def _close_inherited_listeners() -> None:
    """Close a forked child's copies, or a call to a parent that has died would wait for ever."""
    for link in _links.values():
        link._listener.close()


os.register_at_fork(
    before=_call_lock.acquire, after_in_parent=_call_lock.release, after_in_child=_call_lock.release
)
os.register_at_fork(after_in_child=_close_inherited_listeners)
