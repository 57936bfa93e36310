"""Putting off a request to stop, for work that must not be left half done."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def termination_deferred() -> Iterator[None]:
    """Let SIGTERM take effect only after the block. Only the main thread can do that."""
    handler = signal.getsignal(signal.SIGTERM)  # None if it cannot be put back from Python.
    if handler is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)
        if received:
            signal.raise_signal(signal.SIGTERM)
