"""Closing the passes that are still open when the program ends.

Python would close them only after it has emptied the modules that their clean-up needs.
"""

from __future__ import annotations

import atexit
import contextlib
import weakref
from collections.abc import Generator
from typing import Any

Items = Generator[Any, None, None]

_open_passes: weakref.WeakSet[Items] = weakref.WeakSet()


def closed_at_exit(items: Items) -> Items:
    """Return the generator, and see that it is closed while the interpreter is still whole."""
    _open_passes.add(items)
    return items


@atexit.register
def _close_all() -> None:
    for items in list(_open_passes):
        with contextlib.suppress(ValueError):  # A daemon thread is inside it.
            items.close()
