"""The samples that `select()` has chosen, as a map from their new numbers to their stored ones."""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import (
    ArrayFactory,
    ImmutableArray,
    Ints,
    Mask,
    chunks,
    digest_of,
    index_dtype_for,
)


class Selection:
    """The stored samples with these `numbers`, out of `total`. A number may be there twice.

    `hold` decides where the arrays are kept, such as in memory that processes share.
    """

    def __init__(self, numbers: Ints, total: int, hold: ArrayFactory) -> None:
        self.size = len(numbers)
        self.digest = digest_of(chunks(numbers))
        self.is_ascending = bool((numbers[1:] > numbers[:-1]).all())
        narrowed = (chunk.astype(index_dtype_for(total)) for chunk in chunks(numbers))
        self._numbers = hold(f"selection {self.digest}", self.size, narrowed)
        self._repeats: ImmutableArray | None = None
        if not self.is_ascending:
            is_repeat = np.ones(self.size, bool)
            first_positions = np.unique(numbers, return_index=True)[1]
            is_repeat[first_positions] = False
            if is_repeat.any():
                self._repeats = hold(f"repeats {self.digest}", self.size, chunks(is_repeat))

    def stored(self, samples: Ints) -> Ints:
        """Return the stored number of each of these selected samples."""
        return self._numbers.values.take(samples).astype(np.int64)

    def is_repeat(self, samples: Ints) -> Mask | bool:
        """Return whether each sample's stored number also occurs earlier in the selection."""
        if self._repeats is None:
            return False
        return self._repeats.values.take(samples)

    def count_before(self, stored: Ints) -> Ints:
        """Count the selected samples below each stored number. The selection must ascend."""
        numbers = self._numbers.values
        return np.searchsorted(numbers, stored.astype(numbers.dtype))
