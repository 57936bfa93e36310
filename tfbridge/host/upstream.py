"""Every use of another library's private parts, for which it has no public equivalent.

tests/host/test_upstream.py runs each against the real library, and fails when that changes.

A fetcher is the object with which a DataLoader takes items from its dataset and collates them.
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
_FETCHER_MODULE = "torch.utils.data._utils.fetch"
# The size of the table of operations that torchvision gives its v2 policies, such as RandAugment.
_NUM_STOCK_OPERATIONS = 14
_NUM_STOCK_SIGNED_OPERATIONS = 9


def end_workers(batches: Any) -> None:
    """End the worker processes of a DataLoader's iterator at once.

    PyTorch leaves that to the garbage collector, which a kept traceback holds off.
    """
    batches._shutdown_workers()
    for worker in batches._workers:
        # LLVM's OpenMP, which conda's torch uses, leaves this file behind for each worker.
        with contextlib.suppress(OSError):
            os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{worker.pid}_{os.getuid()}")


def datasets_being_batched() -> Iterator[tuple[Any, Any]]:
    """Yield the dataset and the collate_fn of each DataLoader on the call stack that batches."""
    for frame in _callers():
        if frame.f_code.co_name != "fetch":
            continue
        fetcher = frame.f_locals.get("self")
        if getattr(fetcher, "auto_collation", False):
            yield getattr(fetcher, "dataset", None), getattr(fetcher, "collate_fn", None)


def hands_items_straight_on(dataset: object) -> bool:
    """Return whether a DataLoader is iterating this very dataset, with its default `collate_fn`."""
    from torch.utils.data import default_convert

    fetcher = current_fetcher()
    is_its_dataset = getattr(fetcher, "dataset", None) is dataset
    return is_its_dataset and getattr(fetcher, "collate_fn", None) is default_convert


def current_fetcher() -> object | None:
    """Return the innermost fetcher on the call stack, or None. Each pass has a new one."""
    for frame in _callers():
        if frame.f_globals.get("__name__") == _FETCHER_MODULE:
            return frame.f_locals.get("self")
    return None


def items_being_fetched() -> int:
    """Return the batch size of the innermost DataLoader on the call stack, or else 1."""
    for frame in _callers():
        if frame.f_globals.get("__name__") == _FETCHER_MODULE:
            indices = frame.f_locals.get("possibly_batched_index")
            # An unbatched map-style DataLoader has one index here, and not a list.
            return len(indices) if isinstance(indices, list) and indices else 1
    return 1


def starting_iterator() -> object | None:
    """Return the DataLoader iterator on the call stack that is starting its workers, or None."""
    for frame in _callers():
        if frame.f_code.co_name == "__init__" and "_index_queues" in frame.f_code.co_names:
            return frame.f_locals.get("self")
    return None


def pending_requests(iterator: object) -> dict[int, object] | None:
    """Return the requests to a DataLoader's workers whose batches the loop has not taken yet.

    The keys are batch numbers. Each pass has a new dict, and counts from 0. There is none until the
    workers have started.
    """
    return getattr(iterator, "_task_info", None)


def default_store() -> Any:
    """Return the key-value store of torch's default process group."""
    return sys.modules["torch.distributed.distributed_c10d"]._get_default_store()


def num_collectives() -> int:
    """Return how many collectives this process has started, in all its groups of several ranks."""
    groups = list(sys.modules["torch.distributed.distributed_c10d"]._world.pg_map)
    total = 0
    for group in groups:
        with contextlib.suppress(RuntimeError):  # Some backends, such as MPI, do not count them.
            if group.size() > 1:
                total += group._get_sequence_number_for_group()
    return total


def is_called_by_accelerate() -> bool:
    """Return whether a loader that accelerate has prepared is on the call stack."""
    return any(frame.f_globals.get("__name__") == "accelerate.data_loader" for frame in _callers())


def is_called_by_trainer() -> bool:
    """Return whether Hugging Face's Trainer is on the call stack."""
    return any(frame.f_globals.get("__name__") == "transformers.trainer" for frame in _callers())


def is_profiling() -> bool:
    """Return whether `torch.profiler` is recording. A range costs 10 microseconds even if not."""
    return getattr(sys.modules.get("torch.autograd.profiler"), "_is_profiler_enabled", False)


def profiler_range(name: str) -> Any:
    """Return the context manager of a named range, once `is_profiling` has said so."""
    return sys.modules["torch.autograd.profiler"].record_function(name)


def plain_torch_function() -> Any:
    """Return the `__torch_function__` with which operations on a subclass give plain tensors."""
    return sys.modules["torch"]._C._disabled_torch_function_impl


def collation_registry() -> Any:
    """Return the table of types that `default_collate` consults.

    It is documented, but at a private path.
    """
    from torch.utils.data._utils.collate import default_collate_fn_map

    return default_collate_fn_map


def is_tensorflow_running() -> bool:
    """Return whether TensorFlow has started its threads, which importing it does not do."""
    module = sys.modules.get("tensorflow.python.eager.context")
    if not module:
        return False
    context = module.context_safe()
    return context is not None and getattr(context, "_initialized", True)


def path_within(file_system: Any, url: str) -> str:
    """Return a URL as an fsspec file system spells it in its listings."""
    return str(file_system._strip_protocol(url))


def allow_sharing(array_type: type) -> None:
    """Let `RawArray`s of this type go to a spawned process, even one that is already starting."""
    from multiprocessing import reduction, sharedctypes

    reduction.ForkingPickler.register(array_type, sharedctypes.reduce_ctype)  # type: ignore[attr-defined]


def is_altered(step: object) -> bool:
    """Return whether a transform has hooks, or overrides a method or a table of its class."""
    attributes = getattr(step, "__dict__", {})
    if attributes.get("_forward_hooks") or attributes.get("_forward_pre_hooks"):
        return True
    return any(getattr(type(step), name, None) is not None for name in attributes)


def edited_v2_option(step: Any) -> str | None:
    """Return the option of a torchvision v2 transform that disagrees with what it uses, or None.

    A transform derives private attributes from some options, once. A later edit to an option, or to
    such an attribute, does not change the other.
    """
    torch = sys.modules["torch"]
    if hasattr(step, "_fill"):
        fill = step.fill
        if isinstance(fill, (list, tuple)):
            fill = list(fill)
        if step._fill != (fill if isinstance(fill, dict) else {"others": fill}):
            return "fill"
    if callable(getattr(step, "labels_getter", None)) and step.labels_getter != step._labels_getter:
        return "labels_getter"
    if hasattr(step, "_log_ratio"):
        expected = torch.log(torch.tensor(step.ratio))
        if not torch.equal(torch.as_tensor(step._log_ratio), expected):
            return "ratio"
    if hasattr(step, "_policies") and step._policies != step._get_policies(step.policy):
        return "policy"
    if hasattr(step, "_AUGMENTATION_SPACE") and not _has_stock_table(step):
        return "table of operations"
    return None


def _has_stock_table(step: Any) -> bool:
    """Return whether a v2 policy still has torchvision's operations, each with its magnitudes."""
    table = step._AUGMENTATION_SPACE
    num_signed = sum(1 for _, is_signed in table.values() if is_signed)
    magnitude_functions = [function for function, _ in table.values()]
    modules = {function.__module__ for function in magnitude_functions}
    lines = [function.__code__.co_firstlineno for function in magnitude_functions]
    is_in_order = lines == sorted(set(lines))  # Otherwise one operation has another's function.
    return (
        len(table) == _NUM_STOCK_OPERATIONS
        and num_signed == _NUM_STOCK_SIGNED_OPERATIONS
        and modules == {step.__module__}
        and is_in_order
    )


def _callers() -> Iterator[FrameType]:
    """Yield the frames of the call stack, from the innermost out."""
    frame: FrameType | None = sys._getframe(1)  # Not this frame, which would refer to itself.
    while frame is not None:
        yield frame
        frame = frame.f_back
