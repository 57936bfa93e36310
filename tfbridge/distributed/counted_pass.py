"""What one `iter(dataset)` does in any process: learn its epoch, and report how far it gets.

In a DataLoader's worker it does both through a proxy, whose calls are methods of `_Workers` in
`epoch_counter.py`, and run in the parent process.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable

from torch.utils.data import get_worker_info

from tfbridge.distributed.agreement import Claim, PeriodicCheck
from tfbridge.distributed.epoch_counter import EpochCounter, Progress, Resumed, Start
from tfbridge.distributed.topology import Topology
from tfbridge.host import upstream


class CountedPass:
    """One process's share of a pass. Call `prepare` once, then `count` for each item, and `end`.

    In a worker it asks for its epoch only when that is needed, because an error in `iter()` kills
    a persistent worker silently.
    """

    def __init__(self, counter: EpochCounter) -> None:
        worker = get_worker_info()
        self._counter = counter
        self._worker_id = 0
        self._proxy = None
        if worker:
            self._worker_id = worker.id
            self._proxy = counter.proxy
        self._topology = counter.state.begin_pass().topology
        # The number of the DataLoader's pass, if this is the worker's first pass within that.
        self._loader_pass: int | None = None
        self._num_items = 0
        self._items_per_batch = 1
        self._rank_check = PeriodicCheck()
        self._fetcher: weakref.ref[object] | None = None
        if self._proxy is None:
            self._progress = self._track_new_progress()
        elif fetcher := upstream.current_fetcher():
            self._fetcher = weakref.ref(fetcher)

    @property
    def start(self) -> Start:
        """Where the pass begins."""
        return self._progress.start

    @property
    def topology(self) -> Topology:
        """The rank for which the pass reads."""
        _ = self._progress  # A worker learns its rank when it asks for its epoch.
        return self._topology or self._counter.state.placement.resolve()

    @property
    def resumed(self) -> Resumed | None:
        """What StatefulDataLoader loaded for this worker, if no pass has used it up."""
        return self.start.resumed.get(self._worker_id)

    def resume(self, resumed: Resumed) -> None:
        """Make later passes follow on from a state that was loaded into this one."""
        self._counter.resume(self._progress, self._worker_id, resumed)
        if self._proxy:
            self._proxy.call("resume", self._worker_id, resumed)

    def check_in_parent(self, check: Callable[[], None]) -> None:
        """In worker 0, have the parent process run a picklable `check`, and raise its error."""
        if self._proxy and self._worker_id == 0:
            self._proxy.call("run_check", check)

    def prepare(self, claim: Claim | None) -> None:
        """Get ready for the first item, and raise if another rank's values differ from these."""
        self._items_per_batch = upstream.items_being_fetched()
        if self._proxy:
            self._proxy.call("watch")
        if claim is None:
            return
        if claim.progress:
            progress = {**claim.progress, "the DataLoader's batch_size": self._items_per_batch}
            claim = claim._replace(progress=progress)
        if get_worker_info() is None:
            self._rank_check = self._counter.rank_check(claim)
        elif self._proxy and self._worker_id == 0 and self._loader_pass is not None:
            check = functools.partial(self._proxy.call, "check_ranks", self._loader_pass, claim)
            self._rank_check = PeriodicCheck(check)
        self._rank_check.at(0)

    def count(self) -> None:
        """Note that an item is being handed out."""
        self._num_items += 1
        self._progress.num_batches = -(-self._num_items // self._items_per_batch)  # Rounded up.
        self._rank_check.at(self._num_items)

    def end(self) -> None:
        """Note that the pass has run to its end."""
        self._progress.num_batches = math.inf

    @functools.cached_property
    def _progress(self) -> Progress:
        """Ask the parent process for the epoch. Only a worker gets here."""
        assert self._proxy is not None
        counter = self._counter
        pass_number, start, topology = self._proxy.call("begin_pass")
        self._topology = topology
        # A user's dataset may go through this one many times in one pass of the DataLoader.
        loader_pass = (pass_number, self._fetcher)
        is_repeated = counter.loader_pass == loader_pass
        counter.loader_pass = loader_pass
        if not is_repeated:
            self._loader_pass = pass_number
            if not counter.is_chosen_here:
                counter.restart(start)
        counter.is_chosen_here = False
        progress = self._track_new_progress()
        if is_repeated:
            self._proxy.call("report_epoch", progress.start.next.epoch)
        return progress

    def _track_new_progress(self) -> Progress:
        """Register this pass with the counter, which takes it as open until it is collected."""
        weak_self = weakref.ref(self)
        progress = Progress(self._counter.start(), is_open=lambda: weak_self() is not None)
        self._counter.track(progress)
        return progress
