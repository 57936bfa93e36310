"""A stand-in for CUDA on the CPU, which notes what is pinned, copied and queued.

It shows what tfbridge asks of CUDA and in what order, and not what a GPU then does.
"""

import contextlib
import functools
import os
import threading
from typing import NamedTuple

import torch

from tfbridge.batches import devices


class Copy(NamedTuple):
    is_pinned: bool
    num_bytes: int
    bytes_spanned: int


class _Event:
    def __init__(self, gpu):
        self._gpu = gpu

    def record(self, _):
        self._num_copies = len(self._gpu.copies)

    def synchronize(self):
        self._gpu.num_ended_copies = self._num_copies


class SimulatedGpu:
    """The device and its one stream. `queued` has the thread of each task that may be unfinished.

    A finished batch is noted as None.
    """

    def __init__(self, monkeypatch):
        self.copies, self.pinning_threads, self.queued, self._pinned = [], set(), [], {}
        self.num_ended_copies = 0
        to = torch.Tensor.to

        def moved(tensor, *args, **options):
            is_to_gpu = args and str(args[0]).startswith("cuda")
            return self._copied(tensor) if is_to_gpu else to(tensor, *args, **options)

        for name, stand_in in {
            "to": moved,
            "pin_memory": lambda tensor, *_: self._pin(tensor),
            "is_pinned": lambda tensor: self._is_pinned(tensor),
            "record_stream": lambda *_: None,
        }.items():
            monkeypatch.setattr(torch.Tensor, name, stand_in)
        for name in "empty", "empty_strided":
            monkeypatch.setattr(
                torch, name, functools.partial(self._allocate, getattr(torch, name))
            )
        self.generator = torch.Generator()
        for name, stand_in in {
            "init": lambda: None,
            "default_generators": (self.generator,),
            "device": lambda _: contextlib.nullcontext(),
            "Event": lambda **_: _Event(self),
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "set_device": lambda _: None,
            "synchronize": lambda _: self.synchronize(),
            "Stream": lambda _: self,
            "current_stream": lambda _: self,
            "stream": lambda _: contextlib.nullcontext(),
        }.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        # A cache of its own, so that no stream passes between this and a real GPU.
        side_stream = functools.cache(devices._side_stream.__wrapped__)
        monkeypatch.setattr(devices, "_side_stream", side_stream)
        monkeypatch.setattr(os, "register_at_fork", lambda **_: None)

    def synchronize(self):
        self.queued.clear()

    def record_event(self):
        self.queued.append(None)

    def wait_event(self, _):
        pass

    def _allocate(self, allocate, *args, pin_memory=False, **options):
        tensor = allocate(*args, **options)
        if pin_memory:
            self.pinning_threads.add(threading.get_ident())
            self._pinned[tensor.data_ptr()] = tensor  # Held, so that its address is not reused.
        return tensor

    def _pin(self, tensor):
        """As ATen's `_pin_memory`: new memory with the same strides, then `copy_`.

        It drops a subclass, as it does for ours and for those of older torchvision.
        """
        shape, stride = tensor.shape, tensor.stride()
        pinned = torch.empty_strided(shape, stride, dtype=tensor.dtype, pin_memory=True)
        return pinned.copy_(tensor.as_subclass(torch.Tensor))

    def _is_pinned(self, tensor):
        return tensor.data_ptr() in self._pinned

    def _copied(self, tensor):
        num_bytes = tensor.numel() * tensor.element_size()
        self.copies.append(Copy(tensor.is_pinned(), num_bytes, tensor.untyped_storage().nbytes()))
        self.queued.append(threading.get_ident())
        return tensor.clone()
