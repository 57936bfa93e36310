"""Deciding the epoch of each pass over a dataset, from how far the passes before it got.

A pass is one iteration over the dataset. A peek is a pass that was left after one batch, and
`next_epoch.py` has the rule for both.

The counter lives in the process that owns the dataset. Workers ask it through a `WorkerLink`, so
all workers of a pass get one answer, however they were started.
"""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from tfbridge.distributed.agreement import Agreement, Claim, PeriodicCheck, new_dataset_name
from tfbridge.distributed.epoch_state import EpochState
from tfbridge.distributed.next_epoch import NextEpoch
from tfbridge.distributed.topology import Topology
from tfbridge.distributed.worker_link import Proxy, WorkerLink, starting_link

_lock = threading.RLock()  # Each `WorkerLink` calls a counter from a thread of its own.
_live_counters: weakref.WeakSet[EpochCounter] = weakref.WeakSet()


class Resumed(NamedTuple):
    """The state that StatefulDataLoader loaded into one worker's iterator."""

    state: Mapping[str, Any]
    is_at_end: bool


class Start(NamedTuple):
    """Where a pass begins."""

    next: NextEpoch
    is_chosen: bool = False  # Whether `set_epoch` named its epoch.
    resumed: Mapping[int, Resumed] = {}  # By worker: what was loaded, and has not been used up.


class Progress:
    """How far the training loop has got in one pass. `is_open()` is whether it may get further."""

    def __init__(self, start: Start, is_open: Callable[[], bool]) -> None:
        self.start = start
        self.is_open = is_open
        self.last_epoch = start.next.epoch  # Later, if a worker goes through the dataset again.
        self.num_batches: float = 0  # Infinite once the pass has run to its end.
        self.num_counted_batches: float = 0  # What `num_batches` was when the counter last looked.
        self.resumed: dict[int, Resumed] = {}
        self.is_resumed_at_end = False  # Then the next pass may start before this one is seen.

    def refresh(self) -> None:
        """Bring `num_batches` up to date, for a pass that does not do so itself."""


class EpochCounter:
    """The epoch of a dataset's next pass, which `set_epoch` chooses and other passes advance."""

    def __init__(self, state: EpochState) -> None:
        snapshot = state.now()
        self.state = state
        self.name = new_dataset_name()
        self.proxy: Proxy | None = None  # In a worker, it reaches the parent's `_Workers`.
        self.loader_pass: object = None  # In a worker, the DataLoader's pass that it last served.
        self.is_chosen_here = False  # Whether a worker has called `set_epoch` since its last pass.
        self._start = Start(NextEpoch(snapshot.epoch), is_chosen=snapshot.revision > 0)
        self._passes: list[Progress] = []
        self._workers: list[_Workers] = []
        _live_counters.add(self)

    def copy_for_new_dataset(self) -> EpochCounter:
        """Return a counter for another dataset, which starts at this one's next epoch."""
        other = EpochCounter(self.state.copy_for_new_dataset())
        other._start = self.start()._replace(resumed={})
        return other

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A position that was loaded for that epoch is kept."""
        with _lock:
            before = self.start()
            resumed = before.resumed if before.next.epoch == epoch else {}
            self.state.set_epoch(epoch)
            self.restart(Start(NextEpoch(epoch), is_chosen=True, resumed=resumed))
            self.is_chosen_here = get_worker_info() is not None

    def restart(self, start: Start) -> None:
        """Make the next pass begin at `start`, however far the passes so far get."""
        self._start = start
        self._passes = []

    def start(self) -> Start:
        """Return where a pass would begin now."""
        with _lock:
            self._count_passes()
            for workers in self._workers:
                workers.detect_new_pass(self._start)
            self._workers = [workers for workers in self._workers if not workers.link.is_closed]
            return self._start

    def track(self, progress: Progress) -> None:
        """Follow a pass, so that it can advance the epoch."""
        with _lock:
            self._passes.append(progress)

    def advance_epoch(self, start: NextEpoch, is_peek: bool) -> None:
        """Note that a pass which began at `start` has handed out a batch, or has ended."""
        following = self._start.next.after(start, is_peek)
        if following.epoch == self._start.next.epoch:
            self._start = self._start._replace(next=following)
        else:
            self._start = Start(following)

    def resume(self, progress: Progress, worker: int, resumed: Resumed) -> None:
        """Go on from a state that was loaded into one worker's share of a pass."""
        epoch = resumed.state["epoch"]
        with _lock:
            is_chosen = progress.start.is_chosen
            if is_chosen and progress.start.next.epoch != epoch:
                return
            progress.resumed[worker] = resumed
            progress.start = Start(NextEpoch(epoch), is_chosen, progress.resumed)
            progress.last_epoch = epoch
            self.restart(progress.start)
            self.track(progress)
            ended = [other for other in progress.resumed.values() if other.is_at_end]
            if len(ended) == max(resumed.state["num_workers"], 1):
                progress.is_resumed_at_end = True
                next_epoch = epoch if is_chosen else epoch + 1
                self._start = Start(NextEpoch(next_epoch), is_chosen)

    def agreement(self, claim: Claim) -> Agreement | None:
        """Return a pass's comparison with the other ranks, or None if none shares its data."""
        peers = self.state.placement.peers(claim.settings.get("data", ""))
        if peers is None:
            return None
        return Agreement(f"{peers}/{self.name}", claim)

    def rank_check(self, claim: Claim) -> PeriodicCheck:
        """Return the check that runs a pass's `agreement` in this process."""
        agreement = self.agreement(claim)
        if agreement is None:
            return PeriodicCheck()
        return PeriodicCheck(agreement.check)

    def _count_passes(self) -> None:
        """Advance the epoch for each pass that has made progress, and drop the closed passes."""
        # The oldest comes last, so that peeks inside its loop do not count as consecutive.
        for progress in self._passes[::-1]:
            is_open = progress.is_open()
            progress.refresh()
            if progress.num_batches != progress.num_counted_batches:
                progress.num_counted_batches = progress.num_batches
                if progress.num_batches == 1:
                    self.advance_epoch(progress.start.next, is_peek=True)
                else:
                    self.advance_epoch(NextEpoch(progress.last_epoch), is_peek=False)
            if not is_open:
                self._passes.remove(progress)

    def _link_to(self, link: WorkerLink | None) -> None:
        """Set `proxy` for a process that is about to start. It is a worker if it has a `link`."""
        if get_worker_info() is not None:
            return
        with _lock:
            if link and not any(workers.link is link for workers in self._workers):
                start = self.start()  # First, because it replaces the list.
                self._workers.append(_Workers(self, link, start))
            proxies = (workers.proxy for workers in self._workers if workers.link is link)
            self.proxy = next(proxies, None)

    def __getstate__(self) -> dict[str, object]:
        link = starting_link() if get_spawning_popen() else None
        self._link_to(link)
        return {**vars(self), "_start": self.start(), "_passes": [], "_workers": []}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        _live_counters.add(self)


class _LoaderProgress(Progress):
    """The progress of a pass of a DataLoader with workers, which its pending requests show."""

    def __init__(self, start: Start, link: WorkerLink) -> None:
        super().__init__(start, is_open=lambda: not link.is_closed and self._is_latest())
        self._link = link
        self.requests = link.pending_requests()
        self.is_begun = False  # Until a worker asks, it may be a pass over other datasets.
        self.topology: Topology | None = None
        self.agreement: Agreement | None = None

    def refresh(self) -> None:
        if self.requests is None:
            self.requests = self._link.pending_requests()
        if self.is_begun and self.requests is not None:
            # The loop has taken every batch before the first one that is pending.
            self.num_batches = min(self.requests, default=math.inf)

    def _is_latest(self) -> bool:
        return self.requests is None or self.requests is self._link.pending_requests()


class _Workers:
    """Follows the passes of one DataLoader iterator, and answers its workers.

    They call `begin_pass` and the methods after it, through `proxy`.
    """

    def __init__(self, counter: EpochCounter, link: WorkerLink, start: Start) -> None:
        self._counter = counter
        self.link = link
        self.proxy = link.serve(self)
        self._pass_number = 0
        self._progress = _LoaderProgress(start, link)
        counter.track(self._progress)

    def detect_new_pass(self, start: Start) -> None:
        """Track any pass that the iterator has started since the last call, as from `start`."""
        self._progress.refresh()
        is_replaced = self._progress.requests is not self.link.pending_requests()
        if is_replaced or self._progress.is_resumed_at_end:
            self._pass_number += 1
            self._progress = _LoaderProgress(start, self.link)
            self._counter.track(self._progress)

    def begin_pass(self) -> tuple[int, Start, Topology | None]:
        """Return the number of the DataLoader's pass, where it begins, and the rank."""
        with _lock:
            is_running = self._progress.is_begun and self._progress.is_open()
            if not is_running or self._progress.is_resumed_at_end:
                self._counter.start()  # It calls `detect_new_pass`.
            progress = self._progress
            if not progress.is_begun:
                progress.is_begun = True
                progress.topology = self._counter.state.publish_topology()
            return self._pass_number, progress.start, progress.topology

    def watch(self) -> None:
        """Keep a reference to the pass's requests, which may not have existed at `begin_pass`."""
        self._progress.refresh()

    def run_check(self, check: Callable[[], None]) -> None:
        """Run a worker's check on the objects of this process."""
        check()

    def report_epoch(self, epoch: int) -> None:
        """Note that a worker has gone on to `epoch` within this pass."""
        self._progress.last_epoch = max(self._progress.last_epoch, epoch)
        self._progress.num_counted_batches = 0  # So that the counter counts the pass again.

    def resume(self, worker: int, resumed: Resumed) -> None:
        """Go on from a state that was loaded into one worker of this pass."""
        self._counter.resume(self._progress, worker, resumed)

    def check_ranks(self, pass_number: int, claim: Claim) -> bool:
        """Raise if another rank differs in this pass. Return whether to ask again later."""
        progress = self._progress
        if pass_number != self._pass_number:
            return False
        if progress.agreement is None:
            progress.agreement = self._counter.agreement(claim)
        return progress.agreement is not None and progress.agreement.check()


def _link_all() -> None:
    """Prepare every counter for a fork, which may be that of a worker."""
    counters = list(_live_counters)
    if not counters:
        return
    link = starting_link()
    for counter in counters:
        counter._link_to(link)


def _forget_parent() -> None:
    """Drop what a forked child has inherited of its parent's threads and passes."""
    global _lock
    _lock = threading.RLock()
    for counter in _live_counters:
        counter._passes = []
        counter._workers = []


os.register_at_fork(before=_link_all, after_in_child=_forget_parent)
