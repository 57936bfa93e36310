"""The decoder of packed rows: it decodes each passage once, and copies the fragments into rows."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from tfbridge.arrays import Array, Mask, run_bounds
from tfbridge.errors import FeatureError, RowError
from tfbridge.features.groups import Fields
from tfbridge.host.prefetch import Job
from tfbridge.pipeline.batch_builder import BatchBuilder, FillTask
from tfbridge.pipeline.field_parser import NUMBER_INFLATION
from tfbridge.pipeline.outputs import OutputSpec
from tfbridge.pipeline.protocols import JobLimits, MakeJob, PassContext, Reader
from tfbridge.pipeline.recipe import advice_for_recipe
from tfbridge.plan.schedule import BatchIndices
from tfbridge.text.decoder import TokensDecoder, token_job_limits, token_output
from tfbridge.text.features import read_stored_text, read_stored_tokens
from tfbridge.text.packing.fragments import PACKING_KERNELS
from tfbridge.text.packing.source import RowPayloads
from tfbridge.text.stored_text import StoredText, tokenize
from tfbridge.text.token_features import LABELS, POSITIONS, Tokenized
from tfbridge.text.tokenizing import BYTES_PER_CHARACTER

_OUTPUTS = ("input_ids", POSITIONS, LABELS)
_NO_POSITIONS = np.empty(0, np.int64)


@dataclass(frozen=True)
class PackedDecoder:
    """A `Decoder[RowPayloads]`.

    Attributes:
        decoder: that of the same recipe for whole records.
        max_tokens: the length to which documents are truncated, if they are.
        count_files: says which files hold the token counts, for an error.
    """

    decoder: TokensDecoder
    max_tokens: int | None
    count_files: str

    @property
    def output(self) -> OutputSpec:
        return token_output(_OUTPUTS, self.decoder.options.seq_length)

    @property
    def job_limits(self) -> JobLimits:
        return token_job_limits(self.decoder.options, len(_OUTPUTS))

    def open(self, context: PassContext) -> MakeJob[RowPayloads]:
        options = self.decoder.options
        parser = self.decoder.parser
        parse_fields = parser.load()
        write_rows = parser.backend.load(PACKING_KERNELS).write_rows
        builder = BatchBuilder(self.output, context.memory)
        # The working memory for each stored byte.
        growth = NUMBER_INFLATION if options.tokenizer is None else BYTES_PER_CHARACTER

        def fill(reader: Reader[RowPayloads], indices: BatchIndices, arrays: list[Array]) -> None:
            read = reader.read(indices)
            with read.naming_records(), advice_for_recipe(if_wrong_dtype=options.dtype_advice):
                tokens = self._read_tokens(parse_fields(read.payloads), read)
            passage_starts = run_bounds(tokens.lengths)
            write_rows(
                tokens.ids,
                tokens.labels,
                _NO_POSITIONS if tokens.positions is None else tokens.positions,
                passage_starts[read.fragments.passages] + read.fragments.starts,
                read.fragments.lengths,
                read.fragments.rows,
                options.pad_id,
                *arrays,
            )

        def make_job(reader: Reader[RowPayloads], indices: BatchIndices) -> Job:
            task = FillTask(functools.partial(fill, reader), [range(indices.num_rows)])
            return builder.job(indices, [task], growth * indices.num_bytes)

        return make_job

    def _read_tokens(self, fields: Fields, read: RowPayloads) -> Tokenized:
        """Return the tokens of each passage, or raise if they are not as many as were counted."""
        parser = self.decoder.parser
        if self.decoder.tokenizer is None:
            tokens = read_stored_tokens(parser, fields, self.decoder.options.labels_key)
            tokens = tokens.without_padding()
        else:
            stored = self._narrow_text(read_stored_text(parser, fields), read)
            tokens = tokenize(stored, self.decoder.tokenizer, self.max_tokens)
        lengths = tokens.lengths
        if self.max_tokens is not None:
            lengths = np.minimum(lengths, self.max_tokens)
        self._refuse_stale(lengths != read.passages.lengths)
        return tokens

    def _narrow_text(self, stored: StoredText, read: RowPayloads) -> StoredText:
        """Return the text of the passages alone. A document with segments has just one value."""
        is_partial = read.passages.is_partial
        if not is_partial.any():
            return stored
        self._refuse_stale(is_partial & (stored.counts != 1))
        passages = read.passages.rows(stored.rows)  # One for each value.
        is_partial[read.sliced] = False  # Those have no other bytes.
        is_too_wide = is_partial[stored.rows]
        starts, ends = stored.spans.T
        narrowed = np.stack([starts + passages.first_bytes, starts + passages.stop_bytes], axis=1)
        return stored._replace(
            spans=np.where(is_too_wide[:, None], narrowed.clip(max=ends[:, None]), stored.spans),
            is_first=passages.first_tokens == 0,
            is_last=passages.stop_tokens == passages.counts,
        )

    def _refuse_stale(self, is_stale: Mask) -> None:
        if is_stale.any():
            problem = (
                f"feature {self.decoder.options.key!r} now has another number of tokens than was "
                "counted, so the record or the tokenizers library has changed. To count again, "
                f"delete {self.count_files}, and create the dataset again."
            )
            raise RowError(int(is_stale.argmax()), FeatureError(problem))
