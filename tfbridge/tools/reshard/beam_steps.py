"""The rebalance as a Beam pipeline. Workers import this, so it needs few packages.

Beam's own sinks deal records by bundle, and its text source cuts quoted fields. So each file is
counted first, which gives every record its place and thus its shard.
"""

from __future__ import annotations

import bisect
import itertools
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import apache_beam as beam
from apache_beam.io.filesystem import CompressionTypes
from apache_beam.io.filesystems import FileSystems

from tfbridge.arrays import part_sizes
from tfbridge.errors import InputError
from tfbridge.records.format.reading import payloads
from tfbridge.records.format.sniffing import SNIFF_SIZE
from tfbridge.records.format.writer import framed
from tfbridge.storage.compression import WINDOW_BITS
from tfbridge.tools.corpus.csv_rows import Layout

_CHUNK_BYTES = 1 << 20


def open_any(path: str) -> Any:
    """Open a local file or URL through Beam, and give its bytes as they are stored.

    The caller finds the compression from the content, where Beam would go by the name.
    """
    return FileSystems.open(path, compression_type=CompressionTypes.UNCOMPRESSED)


@dataclass(frozen=True)
class Steps:
    """The steps of the Beam pipeline, which count, deal and write items into `parts` shards.

    An item is a framed record, or a CSV row if there is a `layout`.
    """

    stage: str  # Shard n is written to stage + n, and the record count to stage + "count".
    parts: int
    compression: str | None
    layout: Layout | None

    def add_to(self, pipeline: Any, paths: list[str]) -> None:
        """Add the steps that rebalance these files to a Beam pipeline."""
        files = pipeline | "Files" >> beam.Create(list(enumerate(paths)))
        counts = beam.pvalue.AsDict(files | "Count" >> beam.MapTuple(self.count))
        chunks = files | "Read" >> beam.FlatMap(
            lambda file, n: self.chunks(file[0], file[1], n), counts
        )
        every_shard = pipeline | "Shards" >> beam.Create([(n, (0, b"")) for n in range(self.parts)])
        grouped = (chunks, every_shard) | beam.Flatten() | beam.GroupByKey()
        _ = grouped | "Write" >> beam.Map(
            lambda shard, n: self.write(shard[0], shard[1], n), counts
        )

    def count(self, number: int, path: str) -> tuple[int, int]:
        """Return a file's number, as given, and how many items it holds."""
        return number, sum(1 for _ in self._items(path))

    def chunks(
        self, number: int, path: str, counts: dict[int, int]
    ) -> Iterator[tuple[int, tuple[int, bytes]]]:
        """Yield (shard, (item count, bytes)) for runs of a file's items."""
        ends = list(itertools.accumulate(part_sizes(sum(counts.values()), self.parts)))
        first = sum(count for other, count in counts.items() if other < number)
        placed = enumerate(self._items(path), first)
        for shard, run in itertools.groupby(placed, lambda item: bisect.bisect(ends, item[0])):
            size, chunk = 0, bytearray()
            for _, item in run:
                size += 1
                chunk += item
                if len(chunk) >= _CHUNK_BYTES:
                    yield shard, (size, bytes(chunk))
                    size, chunk = 0, bytearray()
            yield shard, (size, bytes(chunk))

    def write(
        self, shard: int, chunks: Iterable[tuple[int, bytes]], counts: dict[int, int]
    ) -> None:
        """Write one shard from its chunks. With shard 0, also write the total number of items."""
        total, written = sum(counts.values()), 0
        header = f"{self.layout.header}\n".encode() if self.layout and self.layout.header else b""
        compressor = self.compression and zlib.compressobj(wbits=WINDOW_BITS[self.compression])
        with self._create(shard) as file:
            for size, data in itertools.chain([(0, header)], chunks):
                file.write(compressor.compress(data) if compressor else data)
                written += size
            file.write(compressor.flush() if compressor else b"")
        if shard >= self.parts or written != part_sizes(total, self.parts)[shard]:
            raise InputError("the input changed while it was read. Run the command again.")
        if shard == 0:
            with self._create("count") as file:
                file.write(str(total).encode())

    def _create(self, name: int | str) -> Any:
        path = f"{self.stage}{name}"
        return FileSystems.create(path, compression_type=CompressionTypes.UNCOMPRESSED)

    def _items(self, path: str) -> Iterator[bytes]:
        if self.layout is not None:
            batches = self.layout.rows(path, open_any)
            yield from (f"{row}\n".encode() for rows in batches for row in rows)
            return
        with open_any(path) as file:
            head = file.read(SNIFF_SIZE)
            file.seek(0)
            yield from map(framed, payloads(path, file, head))
