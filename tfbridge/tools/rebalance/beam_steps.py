"""The steps of the rebalance as a Beam pipeline. Workers import this, so it needs few packages.

An item is a framed record or a CSV row. Beam's own sinks assign items to shards by bundle, and its
text source cuts quoted fields. So each file is counted first, which gives every item its position
in the whole input, and thus its shard.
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
from tfbridge.records.format.encoding import frame_record
from tfbridge.records.format.reading import payloads
from tfbridge.records.format.sniffing import SNIFF_SIZE
from tfbridge.tools.inputs.csv_rows import CsvTable, header_line, require_one_quoting

Chunk = tuple[int, bytes]  # A number of items, and their bytes.

TOTALS_FILE = "count"  # It holds the number of items, a space, and that of repeated headers.
_CHUNK_BYTES = 1 << 20
_COMPRESSION_TYPES = {"gzip": CompressionTypes.GZIP, "zlib": CompressionTypes.DEFLATE}


class FileCount(NamedTuple):
    """What the first reading of a file found."""

    num_items: int
    repeated_headers: int
    quotings: dict[str, str]  # As `CsvTable` has them.


Counts = dict[int, FileCount]  # By the file's number.


def open_stored(path: str) -> Any:
    """Open a local file or URL through Beam, and give its bytes as they are stored.

    The caller finds the compression from the content, where Beam would go by the name.
    """
    return FileSystems.open(path, compression_type=CompressionTypes.UNCOMPRESSED)


@dataclass(frozen=True)
class RebalanceSteps:
    """The steps that count the items, assign them to shards, and write those.

    The items are CSV rows if there is a `table`, and otherwise records.
    """

    staging_prefix: str  # A shard's number, or `TOTALS_FILE`, is added to it.
    num_shards: int
    compression: str | None
    table: CsvTable | None

    def add_to(self, pipeline: beam.Pipeline, paths: list[str]) -> None:
        """Add the steps that rebalance these files to a Beam pipeline."""
        files = pipeline | "Files" >> beam.Create(list(enumerate(paths)))
        counts = beam.pvalue.AsDict(files | "Count" >> beam.MapTuple(self.count_file))
        chunks = files | "Read" >> beam.FlatMap(self.read_chunks, counts)
        # An empty chunk for each shard, so that one which gets no items is written too.
        empty_chunks = [(shard, (0, b"")) for shard in range(self.num_shards)]
        every_shard = pipeline | "Shards" >> beam.Create(empty_chunks)
        grouped = (chunks, every_shard) | beam.Flatten() | beam.GroupByKey()
        _ = grouped | "Write" >> beam.Map(self.write_shard, counts)

    def count_file(self, file_number: int, path: str) -> tuple[int, FileCount]:
        """Return a file's number, as given, and its entry in the `Counts`."""
        repeated_headers: list[int] = []
        num_items = sum(1 for _ in self._read_items(path, repeated_headers.append))
        quotings = dict(self.table.quotings) if self.table else {}
        return file_number, FileCount(num_items, sum(repeated_headers), quotings)

    def read_chunks(self, file: tuple[int, str], counts: Counts) -> Iterator[tuple[int, Chunk]]:
        """Yield the items of a numbered file in chunks, each after the number of its shard."""
        file_number, path = file
        quotings = {}
        for count in counts.values():
            quotings.update(count.quotings)
        require_one_quoting(quotings)

        shard_ends = list(itertools.accumulate(part_sizes(_total_items(counts), self.num_shards)))
        first_position = sum(
            count.num_items for number, count in counts.items() if number < file_number
        )

        def shard_of(numbered_item: tuple[int, bytes]) -> int:
            position, _ = numbered_item
            return bisect.bisect(shard_ends, position)

        items = self._read_items(path, on_repeats=lambda _: None)
        for shard, numbered_items in itertools.groupby(enumerate(items, first_position), shard_of):
            num_items = 0
            data = bytearray()
            for _, item in numbered_items:
                num_items += 1
                data += item
                if len(data) >= _CHUNK_BYTES:
                    yield shard, (num_items, bytes(data))
                    num_items = 0
                    data = bytearray()
            yield shard, (num_items, bytes(data))

    def write_shard(self, group: tuple[int, Iterable[Chunk]], counts: Counts) -> None:
        """Write one shard from its chunks. With shard 0, also write the `TOTALS_FILE`."""
        shard, chunks = group
        num_written = 0
        with self._create_file(shard, self.compression) as file:
            file.write(header_line(self.table))
            for num_items, data in chunks:
                file.write(data)
                num_written += num_items

        total = _total_items(counts)
        if shard >= self.num_shards or num_written != part_sizes(total, self.num_shards)[shard]:
            raise InputError(CHANGED)
        if shard == 0:
            repeated_headers = sum(count.repeated_headers for count in counts.values())
            with self._create_file(TOTALS_FILE) as file:
                file.write(f"{total} {repeated_headers}".encode())

    def _create_file(self, name: int | str, compression: str | None = None) -> Any:
        compression_type = _COMPRESSION_TYPES.get(compression or "", CompressionTypes.UNCOMPRESSED)
        return FileSystems.create(f"{self.staging_prefix}{name}", compression_type=compression_type)

    def _read_items(self, path: str, on_repeats: Callable[[int], None]) -> Iterator[bytes]:
        """Yield a file's items. `on_repeats` gets the counts of rows that repeat the header."""
        if self.table is not None:
            for rows in self.table.rows(path, open_stored, on_repeats):
                for row in rows.texts:
                    yield f"{row}\n".encode()
            return
        with open_stored(path) as file:
            head = file.read(SNIFF_SIZE)
            file.seek(0)
            yield from map(frame_record, payloads(path, file, head))


def _total_items(counts: Counts) -> int:
    return sum(count.num_items for count in counts.values())
