"""The rule by which the epoch advances from one pass over a dataset to the next.

A pass advances it, unless it is a peek: a pass that was left after one batch. One rank may peek
alone, so a peek must change nothing. But a loop of `next(iter(loader))` must not get one batch for
ever, so a peek straight after another counts as a pass.

    passes:  full  peek  full  peek  peek  peek  full
    epoch:   0     1     1     2     2     3     4
"""

from __future__ import annotations

from typing import NamedTuple


class NextEpoch(NamedTuple):
    """The epoch of the next pass, and whether the last pass was a peek."""

    epoch: int
    follows_peek: bool = False

    def after(self, start: NextEpoch, is_peek: bool) -> NextEpoch:
        """Return the next epoch once a pass that began at `start` has given a batch, or ended.

        Passes may overlap, so an older one never moves the epoch back.
        """
        epoch = start.epoch
        if not is_peek or start.follows_peek:
            epoch += 1
        return NextEpoch(max(self.epoch, epoch), follows_peek=is_peek)
