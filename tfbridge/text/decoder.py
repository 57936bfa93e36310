"""The decoder of `Tokens`: it pads or cuts each record, and writes its labels and positions."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tfbridge.arrays import Array, Ints, object_array, split_runs
from tfbridge.batches.markers import padded_row
from tfbridge.batches.ragged import Ragged
from tfbridge.errors import ArgumentError, FeatureError, RowError
from tfbridge.features.groups import Fields
from tfbridge.host.prefetch import Job
from tfbridge.pipeline.batch_builder import BatchBuilder, FillTask
from tfbridge.pipeline.field_parser import NUMBER_INFLATION, FieldDecoder
from tfbridge.pipeline.outputs import ArraySpec, Assembler, DecodedBatch, OutputSpec
from tfbridge.pipeline.protocols import JobLimits, MakeJob, PassContext, Reader
from tfbridge.pipeline.recipe import advice_for_recipe
from tfbridge.plan.schedule import BatchIndices
from tfbridge.records.format.payloads import Payloads
from tfbridge.text import token_features
from tfbridge.text.features import StoredMarks, TokensOptions, read_stored_text, read_stored_tokens
from tfbridge.text.positions import WritePositions, load_write_positions
from tfbridge.text.stored_text import tokenize
from tfbridge.text.token_features import IGNORED_LABEL, LABELS, POSITIONS, Tokenized
from tfbridge.text.tokenizing import BATCH_CHARACTERS, BYTES_PER_CHARACTER, DocumentTokenizer

# Small batches share a job, up to so many rows and so many values in all their arrays.
_MAX_BUNDLED_ROWS = 1024
_MAX_BUNDLED_VALUES = 3 << 19
_MAX_BUNDLED_TEXT_TOKENS = 1 << 18


@dataclass(frozen=True)
class _TokensAssembler(Assembler):
    """Makes dicts of tensors.

    Without a `seq_length`, each row is an array of its own, and `paddings` has the value that
    pads each output to the longest row. Otherwise `paddings` is None.
    """

    names: tuple[str, ...]
    paddings: tuple[int, ...] | None

    def make_batch(self, decoded: DecodedBatch) -> dict[str, Any]:
        if self.paddings is None:
            return dict(zip(self.names, map(torch.from_numpy, decoded.values)))
        return dict(zip(self.names, map(_pad_to_longest, decoded.values, self.paddings)))

    def make_samples(self, decoded: DecodedBatch) -> Iterable[Any]:
        samples = []
        for rows in zip(*decoded.values):
            if self.paddings is None:
                samples.append(dict(zip(self.names, map(torch.from_numpy, rows))))
            else:
                samples.append(dict(zip(self.names, map(padded_row, rows, self.paddings))))
        return samples

    def require_mixable(self, outputs: Sequence[OutputSpec], is_batched: bool) -> None:
        assemblers = [output.assembler for output in outputs]
        all_names = [each.names for each in assemblers if isinstance(each, _TokensAssembler)]
        if len(all_names) < len(outputs):
            return
        for number, names in enumerate(all_names):
            if names != self.names:
                raise ArgumentError(
                    f"dataset 0 gives {list(self.names)} and dataset {number} gives {list(names)}, "
                    "which cannot share a batch. Call packed() on each dataset, or give its Tokens "
                    "an eos_id, unless its records hold packed position_ids. Or give the Mix a "
                    "collate_fn."
                )


def _pad_to_longest(rows: Array, padding: int) -> Any:
    values = torch.from_numpy(np.concatenate(rows.tolist()))
    lengths = torch.tensor([len(row) for row in rows])
    return Ragged(values, lengths).padded(value=padding)


def token_output(
    names: tuple[str, ...], length: int | None, paddings: tuple[int, ...] | None = None
) -> OutputSpec:
    """Return the output that has an int64 array of each name. Without a `length`, it pads them."""
    return OutputSpec(
        _TokensAssembler(names, paddings),
        tuple(ArraySpec(name, "int64", (length,)) for name in names),
        has_fixed_shapes=length is not None,
    )


def token_job_limits(options: TokensOptions, num_outputs: int) -> JobLimits:
    """Return how large the jobs should be. Those that tokenize are smaller."""
    length = options.seq_length or 1
    max_rows = min(_MAX_BUNDLED_VALUES // (num_outputs * length), _MAX_BUNDLED_ROWS)
    if options.tokenizer is None:
        return JobLimits(max_bundled_samples=max_rows)
    max_rows = min(max_rows, _MAX_BUNDLED_TEXT_TOKENS // length)
    return JobLimits(max_bytes=BATCH_CHARACTERS, max_bundled_samples=max_rows)


@dataclass(frozen=True)
class TokensDecoder(FieldDecoder):
    """A `Decoder[Payloads]` with an int64 array for each key of an item."""

    options: TokensOptions
    marks: StoredMarks
    tokenizer: DocumentTokenizer | None = None

    @property
    def output(self) -> OutputSpec:
        length = self.options.seq_length
        paddings = tuple(self._paddings.values()) if length is None else None
        return token_output(tuple(self._paddings), length, paddings)

    @property
    def job_limits(self) -> JobLimits:
        return token_job_limits(self.options, len(self._paddings))

    def tree_to_cache(self) -> None:
        """Cache the payloads, which are smaller than the parsed ids."""

    def open(self, context: PassContext) -> MakeJob[Payloads]:
        read_fields = self.parser.open()
        builder = BatchBuilder(self.output, context.memory)
        write_positions = None
        if self.options.eos_id is not None:
            write_positions = load_write_positions(self.parser.backend)
        # The working memory for each stored byte.
        growth = 2 if self.tokenizer is None else BYTES_PER_CHARACTER
        if self.options.seq_length is None:
            growth += NUMBER_INFLATION * len(self._paddings)

        def fill(reader: Reader[Payloads], indices: BatchIndices, arrays: list[Array]) -> None:
            with advice_for_recipe(if_wrong_dtype=self.options.dtype_advice):
                fields = read_fields(reader, indices)
            self._fill(arrays, self._read_tokens(fields), write_positions)

        def make_job(reader: Reader[Payloads], indices: BatchIndices) -> Job:
            task = FillTask(functools.partial(fill, reader), [range(indices.num_rows)])
            return builder.job(indices, [task], growth * indices.num_bytes)

        return make_job

    @property
    def _is_packed(self) -> bool:
        return self.options.eos_id is not None or self.marks.has_documents

    @functools.cached_property
    def _paddings(self) -> dict[str, int]:
        """The name of each output, and the value that fills its short rows."""
        paddings = {"input_ids": self.options.pad_id}
        if not self._is_packed:
            paddings["attention_mask"] = 0
        if self._is_packed or self.marks.has_positions:
            paddings[POSITIONS] = 0
        paddings[LABELS] = IGNORED_LABEL
        return paddings

    def _read_tokens(self, fields: Fields) -> Tokenized:
        """Return the tokens of each record, of which none is too long."""
        options = self.options
        if self.tokenizer is None:
            tokens = read_stored_tokens(self.parser, fields, options.labels_key)
        else:
            max_tokens = options.seq_length if options.truncate else None
            tokens = tokenize(read_stored_text(self.parser, fields), self.tokenizer, max_tokens)
        if self._is_packed:
            tokens = tokens.without_padding()
        return self._within_length(tokens)

    def _within_length(self, tokens: Tokenized) -> Tokenized:
        length = self.options.seq_length
        if length is None:
            return tokens
        if self.options.truncate:
            return tokens.truncated(length)
        is_too_long = tokens.lengths > length
        if not is_too_long.any():
            return tokens
        row = int(is_too_long.argmax())
        problem = (
            f"feature {self.options.key!r}: expected at most {length} tokens, found "
            f"{tokens.lengths[row]}. Raise seq_length, or pass truncate=True. To cut documents "
            "into full rows, call packed() on the dataset."
        )
        raise RowError(row, FeatureError(problem))

    def _fill(
        self, arrays: list[Array], tokens: Tokenized, write_positions: WritePositions | None
    ) -> None:
        length = self.options.seq_length
        has_no_padding = length is not None and len(tokens.ids) == arrays[0].size
        if has_no_padding:  # The tokens of all rows then lie end to end in the batch too.
            flat_arrays = [array.reshape(-1) for array in arrays]
        else:
            flat_arrays = [np.empty_like(tokens.ids) for _ in arrays]
        self._write_flat(dict(zip(self._paddings, flat_arrays)), tokens, write_positions)
        if length is None:
            for array, values in zip(arrays, flat_arrays):
                array[:] = object_array(split_runs(values, tokens.lengths))
        elif not has_no_padding:
            is_token = np.arange(length) < tokens.lengths[:, None]
            for array, values, padding in zip(arrays, flat_arrays, self._paddings.values()):
                array[...] = padding
                array[is_token] = values

    def _write_flat(
        self, outputs: Mapping[str, Ints], tokens: Tokenized, write_positions: WritePositions | None
    ) -> None:
        """Fill each output for the tokens of all rows, end to end."""
        ids = outputs["input_ids"]
        labels = outputs[LABELS]
        ids[...] = tokens.ids
        labels[...] = tokens.labels
        if not self._is_packed:
            outputs["attention_mask"][...] = 1 if tokens.attention is None else tokens.attention
        eos_id = self.options.eos_id
        if eos_id is not None and write_positions:
            positions = outputs[POSITIONS]
            write_positions(ids, np.array(tokens.lengths), eos_id, IGNORED_LABEL, positions, labels)
            if tokens.positions is not None:
                tokens.refuse(
                    (tokens.positions >= 0) & (tokens.positions != positions),
                    f"the stored {POSITIONS!r} and eos_id={eos_id} start documents at different "
                    "tokens. Drop eos_id to use the stored ones.",
                )
        elif self.marks.has_positions or tokens.positions is not None:
            positions = self._stored_positions(tokens)
            if self.marks.has_positions:
                outputs[POSITIONS][...] = positions
            if self._is_packed:
                labels[positions == 0] = IGNORED_LABEL

    def _stored_positions(self, tokens: Tokenized) -> Ints:
        """Return each token's position, or raise if the outputs cannot express it."""
        places = tokens.token_indices()
        if tokens.positions is None:
            return places
        positions = np.where(tokens.positions < 0, places, tokens.positions)
        is_text = tokens.is_text()
        is_lost = is_text & (positions != places) & (not self.marks.has_positions)
        if not self._is_packed:
            follows_text = is_text[1:] & is_text[:-1] & (places[1:] > 0)
            is_lost[1:] |= follows_text & token_features.is_document_start(positions)
        tokens.refuse(
            is_lost,
            f"the {POSITIONS!r} of this record are unlike those of the first records, which decide "
            "the form of a batch. Write the records so that one like this comes first, or read "
            "them with features=, in place of Tokens.",
        )
        return positions
