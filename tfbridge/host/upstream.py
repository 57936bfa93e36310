"""Every use of another library's private parts, for which it has no public equivalent.

tests/host/test_upstream.py runs each against the real library, and fails when that changes.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

NUMBA_WITHOUT_REFERENCE_COUNTS = {"_nrt": False}
# The class of what torchvision's `weights.transforms()` gives for a classifier, and its module.
WEIGHTS_TRANSFORM = "ImageClassification", "torchvision.transforms._presets"


def end_workers(batches: Any) -> None:
    """End the worker processes of a DataLoader's iterator now.

    PyTorch leaves that to the garbage collector, which a kept traceback holds off.
    """
    batches._shutdown_workers()
    for worker in batches._workers:
        # LLVM's OpenMP, which conda's torch uses, leaves this in shared memory for each.
        with contextlib.suppress(OSError):
            os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{worker.pid}_{os.getuid()}")


def datasets_being_batched() -> Iterator[tuple[Any, Any]]:
    """The dataset and the collate_fn of each DataLoader on the call stack that makes batches."""
    for frame in _callers():
        fetcher: Any = frame.f_locals.get("self") if frame.f_code.co_name == "fetch" else None
        if getattr(fetcher, "auto_collation", False):
            yield getattr(fetcher, "dataset", None), getattr(fetcher, "collate_fn", None)


def is_called_by_accelerate() -> bool:
    """Whether a loader that accelerate has prepared is on the call stack."""
    return any(frame.f_globals.get("__name__") == "accelerate.data_loader" for frame in _callers())


def is_called_by_trainer() -> bool:
    """Whether Hugging Face's Trainer is on the call stack."""
    return any(frame.f_globals.get("__name__") == "transformers.trainer" for frame in _callers())


def plain_torch_function() -> Any:
    """The `__torch_function__` with which operations on a subclass give plain tensors."""
    return sys.modules["torch"]._C._disabled_torch_function_impl


def collation_registry() -> Any:
    """The table of types that `default_collate` consults. It is documented, at a private path."""
    from torch.utils.data._utils.collate import default_collate_fn_map

    return default_collate_fn_map


def is_tensorflow_running() -> bool:
    """Whether TensorFlow has started its threads, which importing it does not do."""
    module = sys.modules.get("tensorflow.python.eager.context")
    context = module.context_safe() if module else None
    return context is not None and getattr(context, "_initialized", True)


def path_within(file_system: Any, url: str) -> str:
    """A URL as an fsspec file system spells it in its listings."""
    return str(file_system._strip_protocol(url))


def allow_sharing(array_type: Any) -> None:
    """Let `RawArray`s of this type go to a spawned process, even one that is already starting."""
    from multiprocessing import reduction, sharedctypes

    reduction.ForkingPickler.register(array_type, sharedctypes.reduce_ctype)  # type: ignore[attr-defined]


def is_altered(step: Any) -> bool:
    """Whether an object has hooks, or hides a method or a table of its class with its own."""
    own = getattr(step, "__dict__", {})
    has_hooks = own.get("_forward_hooks") or own.get("_forward_pre_hooks")
    return bool(has_hooks) or any(getattr(type(step), name, None) is not None for name in own)


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)  # Not this frame, which would refer to itself.
    while frame is not None:
        yield frame
        frame = frame.f_back
