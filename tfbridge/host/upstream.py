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
_FETCHERS = "torch.utils.data._utils.fetch"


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


def current_fetcher() -> Any:
    """The innermost DataLoader fetcher on the call stack, or None. Each pass has a new one."""
    frames = (frame for frame in _callers() if frame.f_globals.get("__name__") == _FETCHERS)
    return next((frame.f_locals.get("self") for frame in frames), None)


def items_being_fetched() -> int:
    """The items in a batch of the innermost DataLoader on the call stack, or else 1."""
    for frame in _callers():
        if frame.f_globals.get("__name__") == _FETCHERS:
            return len(frame.f_locals.get("possibly_batched_index") or [None])
    return 1


def starting_iterator() -> Any:
    """The DataLoader iterator on the call stack that is starting its workers, or None."""
    for frame in _callers():
        if frame.f_code.co_name == "__init__" and "_index_queues" in frame.f_code.co_names:
            return frame.f_locals.get("self")
    return None


def pending_requests(iterator: Any) -> dict[int, Any] | None:
    """The requests to a DataLoader's workers whose batches the loop has not taken, by number.

    Each pass has a new dict, and counts from 0. There is none until the workers have started.
    """
    return getattr(iterator, "_task_info", None)


def default_store() -> Any:
    """The key-value store of torch's default process group."""
    return sys.modules["torch.distributed.distributed_c10d"]._get_default_store()


def num_collectives() -> int:
    """The collectives that this process has started, in all its groups of several ranks."""
    groups = list(sys.modules["torch.distributed.distributed_c10d"]._world.pg_map)
    total = 0
    for group in groups:
        with contextlib.suppress(RuntimeError):  # Some backends, such as MPI, do not count them.
            total += group._get_sequence_number_for_group() if group.size() > 1 else 0
    return total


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


def edited_v2_option(step: Any) -> str | None:
    """The option of a torchvision v2 step, if any, that disagrees with what the step really uses.

    A step derives private attributes from some options, once. An edit to either changes only that.
    """
    torch = sys.modules["torch"]
    if hasattr(step, "_fill") and not isinstance(step.fill, dict):
        is_several = isinstance(step.fill, (list, tuple))
        if step._fill != {"others": list(step.fill) if is_several else step.fill}:
            return "fill"
    if hasattr(step, "_log_ratio"):
        expected = torch.log(torch.tensor(step.ratio))
        if not torch.equal(torch.as_tensor(step._log_ratio), expected):
            return "ratio"
    if hasattr(step, "_policies") and step._policies != step._get_policies(step.policy):
        return "policy"
    if hasattr(step, "_AUGMENTATION_SPACE") and not _is_stock_table(step):
        return "table of operations"
    return None


def _is_stock_table(step: Any) -> bool:
    """Whether a v2 policy still has torchvision's 14 operations, each with its own magnitudes."""
    table = step._AUGMENTATION_SPACE
    signed = {name for name, (_, is_signed) in table.items() if is_signed}
    modules = {magnitudes.__module__ for magnitudes, _ in table.values()}
    lines = [magnitudes.__code__.co_firstlineno for magnitudes, _ in table.values()]
    is_in_order = lines == sorted(set(lines))  # Otherwise one operation has another's.
    return (len(table), len(signed)) == (14, 9) and modules == {step.__module__} and is_in_order


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)  # Not this frame, which would refer to itself.
    while frame is not None:
        yield frame
        frame = frame.f_back
