"""Many `Ragged` values of one batch in one block of memory, as those of a wide record are.

Making two tensors for each of a thousand features takes longer than parsing them. So a *part* of a
block makes its tensors only when they are asked for, and is a plain `Ragged` from then on. Until
then, the parts are joined, pinned, moved and sent between processes as one block.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from tfbridge.arrays import Array
from tfbridge.batches.dtypes import is_numpy_like
from tfbridge.batches.pinning import is_pinned, pinned
from tfbridge.batches.ragged import Ragged


class Block:
    """The values and the lengths of several parts, end to end. All have as many rows.

    Args:
        values, lengths: those of each part in turn.
        bounds: where each part's values start, and where the last one's end.
    """

    def __init__(self, values: Tensor, lengths: Tensor, bounds: list[int]) -> None:
        self.values = values
        self.lengths = lengths
        self._bounds = bounds
        self._num_rows = len(lengths) // (len(bounds) - 1)
        self._may_be_edited = False
        # The latest conversion: what it was, its result, and which parts of that were handed out.
        self._conversion: tuple[object, Block, set[int]] | None = None

    def part(self, index: int) -> RaggedPart:
        part = RaggedPart.__new__(RaggedPart)
        part.block = self
        part.index = index
        return part

    def parts(self) -> list[RaggedPart]:
        """Return every `part`, without the cost of a call for each."""
        parts = list(map(object.__new__, [RaggedPart] * (len(self._bounds) - 1)))
        for index, part in enumerate(parts):
            part.block = self
            part.index = index
        return parts

    def tensors(self, first: int, stop: int) -> tuple[Tensor, Tensor]:
        """Return views of the values and the lengths of some consecutive parts."""
        self._may_be_edited = True
        items = slice(self._bounds[first], self._bounds[stop])
        rows = slice(first * self._num_rows, stop * self._num_rows)
        if self._arrays:  # With storages of their own, or each would pickle the whole block.
            values, lengths = self._arrays
            return torch.from_numpy(values[items]), torch.from_numpy(lengths[rows])
        # With `data`, editing one part does not make autograd think that another has changed.
        return self.values[items].data, self.lengths[rows].data

    def with_tensors(self, values: Tensor, lengths: Tensor) -> Block:
        """Return the block with copies of its tensors, which may be anywhere."""
        if values is self.values and lengths is self.lengths:
            return self
        return Block(values, lengths, self._bounds)

    def converted_part(
        self, index: int, name: object, convert: Callable[[Ragged], Ragged]
    ) -> Ragged:
        """Return `convert` of a part. A loop that converts each in turn converts the block once."""
        if self._may_be_edited:  # An earlier conversion could be out of date.
            return convert(Ragged(*self.tensors(index, index + 1)))
        if self._conversion is None or self._conversion[0] != name or index in self._conversion[2]:
            whole = convert(Ragged(self.values, self.lengths))
            if whole.values is self.values:
                return self.part(index)
            self._conversion = name, self.with_tensors(whole.values, whole.lengths), set()
        _, converted, handed_out = self._conversion
        handed_out.add(index)
        return converted.part(index)

    def __reduce__(self) -> tuple[object, ...]:
        return Block, (self.values, self.lengths, self._bounds)

    @functools.cached_property
    def _arrays(self) -> tuple[Array, Array] | None:
        """The tensors as arrays, if they are in the host's ordinary memory."""
        # PyTorch knows pinned memory by its storage, and keeps that until a copy from it has ended.
        if not is_numpy_like(self.values) or is_pinned(self.values):
            return None
        return self.values.numpy(), self.lengths.numpy()


class RaggedPart(Ragged):
    """A `Ragged` whose tensors are in a `Block`, and have not been asked for."""

    block: Block
    index: int

    @property
    def values(self) -> Any:
        return self._make_plain().values

    @values.setter
    def values(self, values: Any) -> None:
        self._make_plain().values = values

    @property
    def lengths(self) -> Any:
        return self._make_plain().lengths

    @lengths.setter
    def lengths(self, lengths: Any) -> None:
        self._make_plain().lengths = lengths

    def to(self, *args: Any, **kwargs: Any) -> Ragged:
        # As text, because a tensor among the arguments could not be compared.
        name = repr((args, kwargs))
        return self.block.converted_part(self.index, name, lambda rows: rows.to(*args, **kwargs))

    def pin_memory(self) -> Ragged:
        return self.block.converted_part(self.index, pinned, Ragged.pin_memory)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self._make_plain().__reduce_ex__(protocol)

    @staticmethod
    def _merge_neighbours(batches: Sequence[Ragged]) -> Sequence[Ragged]:
        merged = []
        block: Block | None = None
        first = stop = 0  # The parts of `block` that wait to be merged.
        for batch in batches:
            if type(batch) is RaggedPart and batch.block is block and batch.index == stop:
                stop += 1
                continue
            if block:
                merged.append(Ragged(*block.tensors(first, stop)))
            if type(batch) is RaggedPart:
                block = batch.block
                first = batch.index
                stop = first + 1
            else:
                block = None
                merged.append(batch)
        if block:
            merged.append(Ragged(*block.tensors(first, stop)))
        return merged

    def _make_plain(self) -> Ragged:
        """Make the tensors, and turn this very object into a plain `Ragged`."""
        state = vars(self)
        if block := state.get("block"):  # Another thread may have been here first.
            values, lengths = block.tensors(state["index"], state["index"] + 1)
            plain_state = {**state, "values": values, "lengths": lengths}
            del plain_state["block"], plain_state["index"]
            self.__dict__ = plain_state
        self.__class__ = Ragged  # type: ignore[assignment]
        return self


def _reduce_for_process(part: RaggedPart) -> tuple[Callable[..., RaggedPart], tuple[Block, int]]:
    """Pickle a part as its block, which a pickle holds only once, and its place in that."""
    return Block.part, (part.block, part.index)


ForkingPickler.register(RaggedPart, _reduce_for_process)
