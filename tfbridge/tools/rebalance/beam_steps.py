"""The rebalance as a Beam pipeline. Workers import this, so it needs few packages.

Beam's own sinks deal records by bundle, and its text source cuts quoted fields. So each file is
counted first, which gives every record its place and thus its shard.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.io.filesystem import CompressionTypes
from apache_beam.io.filesystems import FileSystems

from tfbridge.arrays import part_sizes
from tfbridge.errors import CHANGED, InputError
from tfbridge.records.format.reading import payloads
from tfbridge.records.format.sniffing import SNIFF_SIZE
from tfbridge.records.format.writer import framed
from tfbridge.tools.inputs.csv_rows import CsvTable, header_line, require_one_quoting

Chunk = tuple[int, bytes]  # A number of items, and their bytes.

_CHUNK_BYTES = 1 << 20
_COMPRESSION_TYPES = {"gzip": CompressionTypes.GZIP, "zlib": CompressionTypes.DEFLATE}


class Count(NamedTuple):
    """What the first reading of a file found."""

    items: int
    repeated_headers: int
    quotings: dict[str, str]  # As `CsvTable` has them.


Counts = dict[int, Count]  # By the file's number.


def open_any(path: str) -> Any:
    """Open a local file or URL through Beam, and give its bytes as they are stored.

    The caller finds the compression from the content, where Beam would go by the name.
    """
    return FileSystems.open(path, compression_type=CompressionTypes.UNCOMPRESSED)


@dataclass(frozen=True)
class Steps:
    """The steps of the Beam pipeline, which count, deal and write items into `parts` shards.

    An item is a framed record, or a CSV row if there is a `table`.
    """

    stage: str  # Shard n is written to stage + n, and the totals to stage + "count".
    parts: int
    compression: str | None
    table: CsvTable | None

    def add_to(self, pipeline: Any, paths: list[str]) -> None:
        """Add the steps that rebalance these files to a Beam pipeline."""
        files = pipeline | "Files" >> beam.Create(list(enumerate(paths)))
        counts = beam.pvalue.AsDict(files | "Count" >> beam.MapTuple(self.count))
        chunks = files | "Read" >> beam.FlatMap(self.chunks, counts)
        every_shard = pipeline | "Shards" >> beam.Create([(n, (0, b"")) for n in range(self.parts)])
        grouped = (chunks, every_shard) | beam.Flatten() | beam.GroupByKey()
        _ = grouped | "Write" >> beam.Map(self.write, counts)

    def count(self, number: int, path: str) -> tuple[int, Count]:
        """Return a file's number, as given, and its entry in the `Counts`."""
        repeats: list[int] = []
        items = sum(1 for _ in self._items(path, repeats.append))
        return number, Count(items, sum(repeats), dict(self.table.quotings) if self.table else {})

    def chunks(self, file: tuple[int, str], counts: Counts) -> Iterator[tuple[int, Chunk]]:
        """Yield runs of the items of a numbered file, each with its shard."""
        number, path = file
        require_one_quoting(dict(pair for n in counts.values() for pair in n.quotings.items()))
        total = sum(count.items for count in counts.values())
        ends = list(itertools.accumulate(part_sizes(total, self.parts)))
        first = sum(count.items for other, count in counts.items() if other < number)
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

    def write(self, group: tuple[int, Iterable[Chunk]], counts: Counts) -> None:
        """Write one shard from its chunks. With shard 0, also write the totals of the counts."""
        shard, chunks = group
        total = sum(count.items for count in counts.values())
        repeats = sum(count.repeated_headers for count in counts.values())
        written = 0
        with self._create(shard, self.compression) as file:
            for size, data in itertools.chain([(0, header_line(self.table))], chunks):
                file.write(data)
                written += size
        if shard >= self.parts or written != part_sizes(total, self.parts)[shard]:
            raise InputError(CHANGED)
        if shard == 0:
            with self._create("count") as file:
                file.write(f"{total} {repeats}".encode())

    def _create(self, name: int | str, compression: str | None = None) -> Any:
        kind = _COMPRESSION_TYPES.get(compression or "", CompressionTypes.UNCOMPRESSED)
        return FileSystems.create(f"{self.stage}{name}", compression_type=kind)

    def _items(self, path: str, on_repeats: Callable[[int], Any] = int) -> Iterator[bytes]:
        if self.table is not None:
            batches = self.table.rows(path, open_any, on_repeats)
            yield from (f"{row}\n".encode() for rows in batches for row in rows.texts)
            return
        with open_any(path) as file:
            head = file.read(SNIFF_SIZE)
            file.seek(0)
            yield from map(framed, payloads(path, file, head))
