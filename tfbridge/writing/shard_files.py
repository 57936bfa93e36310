"""Dividing framed records among the staged files of a set of shards."""

from __future__ import annotations

from collections.abc import Callable

from tfbridge.arrays import run_bounds, run_index
from tfbridge.records.format.framing import OVERHEAD
from tfbridge.records.format.payloads import Payloads
from tfbridge.storage.sink import Sink

DEFAULT_SHARD_BYTES = 128 << 20

OpenSink = Callable[[int], Sink]  # Opens the staged file of this number.


class FilledShards:
    """Shards that are filled one after another, up to `max_bytes`. A larger record gets its own.

    `lengths` has the number of records in each.
    """

    def __init__(self, open_sink: OpenSink, max_bytes: int) -> None:
        self._open_sink = open_sink
        self._max_bytes = max_bytes
        self._sink = open_sink(0)
        self.lengths = [0]

    def add_frame(self, frame: bytes) -> None:
        if self._sink.size and self._sink.size + len(frame) > self._max_bytes:
            self._start_next()
        self._sink.write(frame)
        self.lengths[-1] += 1

    def add_frames(self, frames: Payloads) -> None:
        """Add the frames that lie end to end in a buffer."""
        bounds = run_bounds(frames.ends - frames.starts + OVERHEAD)
        start = 0
        while start < len(frames.starts):
            bytes_left = self._max_bytes - self._sink.size
            stop = int(run_index(bounds, bounds[start] + bytes_left))
            if stop <= start and self._sink.size:
                self._start_next()
                continue
            stop = max(stop, start + 1)
            self._sink.write(frames.buffer.data[bounds[start] : bounds[stop]])
            self.lengths[-1] += stop - start
            start = stop

    def close(self) -> None:
        self._sink.close()

    def _start_next(self) -> None:
        self._sink.close()
        self._sink = self._open_sink(len(self.lengths))
        self.lengths.append(0)


class DealtShards:
    """A fixed number of shards, which get the records in turn. It is used as `FilledShards` is."""

    def __init__(self, open_sink: OpenSink, num_shards: int) -> None:
        self._sinks = list(map(open_sink, range(num_shards)))
        self._next_shard = 0
        self.lengths = [0] * num_shards

    def add_frame(self, frame: bytes | memoryview) -> None:
        shard = self._next_shard
        self._sinks[shard].write(frame)
        self.lengths[shard] += 1
        self._next_shard = (shard + 1) % len(self._sinks)

    def add_frames(self, frames: Payloads) -> None:
        data = frames.buffer.data
        if len(self._sinks) == 1:
            self._sinks[0].write(data)
            self.lengths[0] += len(frames.starts)
            return
        bounds = run_bounds(frames.ends - frames.starts + OVERHEAD).tolist()
        for start, end in zip(bounds, bounds[1:]):
            self.add_frame(data[start:end])

    def close(self) -> None:
        for sink in self._sinks:
            sink.close()
