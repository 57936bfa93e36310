"""Reading records and parsing them into fields: the first half of decoding, which draws nothing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tfbridge.arrays import Ints
from tfbridge.backends.python import joining
from tfbridge.backends.python.reference import refuse_long_lists, refuse_other_messages
from tfbridge.backends.selection import Backend
from tfbridge.features.feature_trees import LeafTree
from tfbridge.features.fields import ImageCodecs, Parsed, check_episodes, has_episodes
from tfbridge.features.groups import Fields, GroupedLeaves
from tfbridge.host.counters import DECODE, PARSE, timed
from tfbridge.pipeline.protocols import Reader
from tfbridge.plan.schedule import BatchIndices
from tfbridge.records.format.payloads import Payloads

NUMBER_INFLATION = 8  # Parsing can make this many bytes of one, as an int64 is a varint.

ReadFields = Callable[[Reader[Payloads], BatchIndices], Fields]
ParseFields = Callable[[Payloads], Fields]
LoadCodecs = Callable[[Backend, bool], ImageCodecs]  # The flag asks for the PNG kernel too.


@dataclass
class FieldParser:
    """Gives a field for each leaf of a tree. A leaf is one value that is read from a record.

    `load_codecs` is needed only if a leaf decodes images. The dataset passes it in, because the
    core does not import `images/`.
    """

    tree: LeafTree
    backend: Backend
    load_codecs: LoadCodecs | None = None

    def open(self) -> ReadFields:
        """Load the kernels, and return the function that reads the fields of some records."""
        parse_fields = self.load()
        return lambda reader, indices: parse_fields(reader.read(indices))

    def load(self) -> ParseFields:
        """Load the kernels, and return the function that parses records which have been read."""
        tree = self.tree
        parser = self.backend.parser(with_lists=bool(tree.lists))
        leaves = GroupedLeaves(tree.leaves)
        parse = parser.prepare(leaves.key_groups, False)
        codecs = self.load_codecs(self.backend, tree.decodes_images) if self.load_codecs else None
        joins_bytes = any(leaf.joins_bytes for leaf in tree.leaves)
        join = self.backend.joiner() if joins_bytes else joining.join
        steps_may_differ = has_episodes(tree.tree)

        is_raw = not (tree.specs or tree.lists)  # Then the records need not be Examples.
        decodes_images = tree.decodes_images

        def parse_columns(payloads: Payloads) -> Parsed:
            refuse_long_lists(payloads)
            columns = parse(payloads)
            lists = parser.parse_lists(payloads, tree.lists) if tree.lists else {}
            refuse_other_messages(payloads, columns, lists)
            return Parsed(payloads, payloads.buffer.data, columns, lists, join, codecs)

        def decode_leaves(parsed: Parsed) -> Fields:
            with timed(DECODE):
                return leaves.read(parsed)

        def parse_fields(payloads: Payloads) -> Fields:
            if is_raw:
                return leaves.read(Parsed(payloads, payloads.buffer.data, {}, {}))
            with timed(PARSE):
                parsed = parse_columns(payloads)
                fields = decode_leaves(parsed) if decodes_images else leaves.read(parsed)
                if steps_may_differ:
                    check_episodes(tree.tree, fields)
            return fields

        return parse_fields

    def is_cached(self, records: Ints) -> bool:
        """Return whether the fields of these records exist already, so that nothing is read."""
        return False

    def is_quick(self, records: Ints) -> bool:
        """Return whether getting the fields takes less time than handing a job to a thread."""
        return False


@dataclass(frozen=True)
class FieldDecoder:
    """The base of the decoders that start from a `FieldParser`. A cache replaces their parser."""

    parser: FieldParser

    # True if users never get the parsed arrays themselves, so that a cache need not copy them.
    copies_fields = False

    def tree_to_cache(self) -> LeafTree | None:
        """Return the leaves whose fields a cache should keep, or None to cache the payloads."""
        return self.parser.tree
