"""Some of the stored samples, in an order of their own."""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Hold, Ints, Mask, chunks, digest_of, narrowest


class Selection:
    """The stored samples with these `numbers`, out of `total`. A number may be there twice."""

    def __init__(self, numbers: Ints, total: int, hold: Hold) -> None:
        self.size, self.digest = len(numbers), digest_of(chunks(numbers))
        self.is_ascending = bool((numbers[1:] > numbers[:-1]).all())
        narrow = (own.astype(narrowest(total)) for own in chunks(numbers))
        self._numbers, self._repeats = hold(f"selection {self.digest}", self.size, narrow), None
        if not self.is_ascending:
            is_repeat = np.ones(self.size, bool)
            is_repeat[np.unique(numbers, return_index=True)[1]] = False
            if is_repeat.any():
                self._repeats = hold(f"repeats {self.digest}", self.size, chunks(is_repeat))

    def stored(self, samples: Ints) -> Ints:
        """The stored number of each of its samples."""
        return self._numbers.values.take(samples).astype(np.int64)

    def repeats(self, samples: Ints) -> Mask | bool:
        """Whether each is a stored sample that it has at an earlier place too."""
        return self._repeats is not None and self._repeats.values.take(samples)

    def counts_before(self, stored: Ints) -> Ints:
        """How many of its samples are stored before each of these, if it `is_ascending`."""
        numbers = self._numbers.values
        return np.searchsorted(numbers, stored.astype(numbers.dtype))
