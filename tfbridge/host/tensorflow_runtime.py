"""Using TensorFlow beside PyTorch: on the CPU, and never in a fork of a running TensorFlow."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
from typing import Any

from tfbridge.errors import ArgumentError
from tfbridge.host import upstream

_is_forked_while_running = False


def _after_fork_in_child() -> None:
    global _is_forked_while_running
    _is_forked_while_running = upstream.is_tensorflow_running()


os.register_at_fork(after_in_child=_after_fork_in_child)


def import_tensorflow() -> Any:
    """Return the `tensorflow` module. Importing starts no threads, so workers can still fork."""
    try:
        return importlib.import_module("tensorflow")
    except ImportError as error:
        raise ArgumentError(f"this needs TensorFlow ({error}): pip install tensorflow") from None


@functools.cache
def hide_gpus() -> None:
    """Keep TensorFlow off the GPUs, as it takes all the memory of each that it sees.

    If it is running already, this does nothing: that was the user's choice.
    """
    with contextlib.suppress(RuntimeError):
        import_tensorflow().config.set_visible_devices([], "GPU")


def on_cpu() -> contextlib.AbstractContextManager[object]:
    """Return the context in which to run TensorFlow's ops. Raise if they would hang."""
    if _is_forked_while_running:
        raise ArgumentError(
            "TensorFlow was already running when this worker was forked, so its threads are gone "
            "and it would hang. Use num_workers=0, or multiprocessing_context='spawn'."
        )
    hide_gpus()
    device: contextlib.AbstractContextManager[object] = import_tensorflow().device("/CPU:0")
    return device
