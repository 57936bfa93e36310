"""Preparing for the reads of packed rows, by preparing for those of their records."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfbridge.arrays import Ints, run_index
from tfbridge.pipeline.protocols import Prefetcher
from tfbridge.plan.schedule import RecordRun
from tfbridge.records.sources.held_windows import NOT_PRELOADED, Preloaded
from tfbridge.text.packing.documents import Documents
from tfbridge.text.packing.fragments import RowPlan


class _SharedLoad:
    """Preloaded records that several windows may need. The last to finish releases them."""

    def __init__(self, preloaded: Preloaded) -> None:
        self.preloaded = preloaded
        self.num_windows = 0

    def release(self) -> None:
        self.num_windows -= 1
        if not self.num_windows:
            self.preloaded.release()
            self.preloaded = NOT_PRELOADED  # Its function refers to the data.


class _Tail(NamedTuple):
    records: Ints
    load: _SharedLoad


class RowPrefetcher:
    """The `Prefetcher` of a plan's rows, given that of the records.

    A stream must not go back in its file, yet its next window may start with records that this one
    ends with. So those, its *tail*, are loaded by themselves, and kept while they are used.
    """

    def __init__(self, records: Prefetcher, plan: RowPlan, documents: Documents) -> None:
        self._records = records
        self._plan = plan
        self._documents = documents
        self._tails: dict[int, _Tail] = {}  # By stream.

    def advise(self, samples: Ints) -> None:
        _, passages = self._plan.fragments(samples)
        documents = passages.documents
        if found := self._plan.find_sliced(passages):  # Little of those records will be read.
            sliced, _ = found
            documents = np.delete(documents, sliced)
        self._records.advise(self._documents.records(documents))

    def preload(self, runs: Sequence[RecordRun], wants_memory: bool) -> Preloaded:
        if not self._documents.are_in_stored_order:
            return NOT_PRELOADED
        loads = []
        bodies = []
        tails = {}
        last_runs = dict(runs)
        for stream, rows in runs:
            records = self._records_around(rows)
            tail = self._tails.get(stream)
            if tail and tail.load.num_windows and np.isin(tail.records, records).any():
                loads.append(tail.load)
                records = np.setdiff1d(records, tail.records, assume_unique=True)
            if rows is last_runs[stream]:
                is_tail = np.isin(records, self._records_around(rows[-1:]))
                if is_tail.any():
                    tails[stream] = records[is_tail]
                records = records[~is_tail]
            bodies.append((stream, records))
        loads.append(self._load(bodies, wants_memory))
        loads.append(self._load(list(tails.items()), wants_memory))
        for stream, records in tails.items():
            self._tails[stream] = _Tail(records, loads[-1])
        for load in loads:
            load.num_windows += 1

        def release() -> None:
            for load in loads:
                load.release()

        return Preloaded(any(load.preloaded.is_in_memory for load in loads), release)

    def _records_around(self, rows: Ints) -> Ints:
        return self._documents.records(self._plan.documents_around(rows))

    def _load(self, runs: list[RecordRun], wants_memory: bool) -> _SharedLoad:
        """Start to load runs of records, which may be empty or reach into later shards."""
        shard_bounds = self._documents.catalog.first_records
        shard_runs = []
        for stream, records in runs:
            shard_starts = np.flatnonzero(np.diff(run_index(shard_bounds, records))) + 1
            shard_runs += [(stream, run) for run in np.split(records, shard_starts) if len(run)]
        if not shard_runs:
            return _SharedLoad(NOT_PRELOADED)
        return _SharedLoad(self._records.preload(shard_runs, wants_memory))
