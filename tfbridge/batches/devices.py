"""Moving batches to a device, one batch ahead of the training loop."""

from __future__ import annotations

import functools
import gc
import os
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from typing import Any

import torch

from tfbridge.batches.nesting import map_leaves
from tfbridge.batches.packing import pack, unpack
from tfbridge.batches.pinning import pinned
from tfbridge.errors import ArgumentError
from tfbridge.host.counters import COPY, Counters, timed
from tfbridge.host.prefetch import thread_pool

Finish = Callable[[Any], Any]


def checked_device(device: torch.device | str | int) -> torch.device:
    """Return a `device=` argument as a `torch.device`. Refuses a GPU that does not exist."""
    try:
        checked = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"device={device!r} is not a device: {error}") from None
    if checked.type == "cuda" and (checked.index or 0) >= torch.cuda.device_count():
        raise ArgumentError(
            f"device={device!r} does not exist: PyTorch sees {torch.cuda.device_count()} GPU(s). "
            'Use the local rank as the index, or device="cpu".'
        )
    return checked


def with_index(device: torch.device) -> torch.device:
    """Settle a bare "cuda" in this thread, because each thread has its own current GPU."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def copy_ahead(
    batches: Iterator[object], device: torch.device, finish: Finish, counters: Counters
) -> Generator[object, None, None]:
    """Yield `finish` of each batch once it is on the device, with errors in their turn.

    Batches are drawn in the caller's thread, where plain transforms must run. Pinning, copying
    and finishing happen on another, while the caller works on the batch before.
    """
    transfer = _CudaTransfer(device) if device.type == "cuda" else _Transfer(device)

    def send(batch: object) -> tuple[object, object]:
        with timed(COPY, counters):
            return transfer.send(batch, finish)

    if device.type not in ("cuda", "cpu", "meta"):  # Others, such as MPS, are not thread-safe.
        yield from (transfer.receive(*send(batch)) for batch in batches)
        return
    with thread_pool(1) as pool:

        def start_next() -> Future[Any]:
            try:
                return pool.submit(send, next(batches))
            except Exception as error:  # StopIteration too.
                failed: Future[Any] = Future()
                failed.set_exception(error)
                return failed

        upcoming = start_next()
        while True:
            current = upcoming
            upcoming = start_next()
            if isinstance(current.exception(), StopIteration):
                return
            yield transfer.receive(*current.result())


class _Transfer:
    """Moves batches to one device. `send` runs on the helper thread, `receive` on the caller's.

    Only dense tensors go ahead. Other things with a `to` method hide their memory from us, so it
    could not be handed from one stream to another.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def send(self, batch: object, finish: Finish) -> tuple[object, object]:
        """Return the batch, and whatever `receive` needs to know that it has arrived."""
        return finish(self._copy_all(batch)), None

    def receive(self, batch: object, arrival: object) -> object:
        """Return a batch that was sent, ready for use in the caller's thread."""
        return map_leaves(self._receive_leaf, batch)

    def _copy_all(self, batch: object) -> object:
        return map_leaves(lambda leaf: self._copy(leaf) if _is_dense(leaf) else leaf, batch)

    def _receive_leaf(self, leaf: Any) -> Any:
        return self._hand_to_caller(leaf) if _is_dense(leaf) else leaf.to(self.device)

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device)

    def _hand_to_caller(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor


class _CudaTransfer(_Transfer):
    def __init__(self, device: torch.device) -> None:
        super().__init__(with_index(device))
        self._stream = _side_stream(self.device.index)

    def send(self, batch: object, finish: Finish) -> tuple[object, object]:
        torch.cuda.set_device(self.device)  # Or pinning would open a context on GPU 0.
        batch = map_leaves(_pin_if_on_host, pack(batch))
        with torch.cuda.stream(self._stream):
            copied = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            try:
                sent = self._copy_all(batch)
            finally:
                # A decoder reuses the batch's memory once it is dropped, so the copies must end.
                copied.record(self._stream)
                copied.synchronize()
            return finish(sent), self._stream.record_event()

    def receive(self, batch: Any, arrival: Any) -> Any:
        torch.cuda.current_stream(self.device).wait_event(arrival)
        return unpack(super().receive(batch, arrival))

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cpu:  # A transform made it there, with kernels that may still be running.
            torch.cuda.synchronize(tensor.device)
            return tensor.to(self.device)
        return tensor.to(self.device, non_blocking=True)

    def _hand_to_caller(self, tensor: torch.Tensor) -> torch.Tensor:
        # Or the side stream could reuse this memory while the caller's kernels still read it.
        tensor.record_stream(torch.cuda.current_stream(self.device))
        return tensor


def _pin_if_on_host(leaf: Any) -> Any:
    return pinned(leaf) if _is_dense(leaf) and leaf.is_cpu else leaf


def _is_dense(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided


@functools.cache
def _side_stream(index: int) -> torch.cuda.Stream:
    """Return the CUDA stream on which batches are copied to a GPU.

    There is one for all passes, because PyTorch caches freed memory for each stream separately.
    """
    # A forked worker that collected one of this process's batches as garbage would call CUDA to
    # free it, and abort.
    os.register_at_fork(after_in_child=gc.freeze)
    return torch.cuda.Stream(index)  # type: ignore[no-untyped-call]
