"""Reading the features that have a value for each token: labels, masks and positions.

The `Tokens` recipe uses them where a record has them. Arrays hold the tokens of several rows, end
to end. A token is learned if its label is not `IGNORED_LABEL`, so that it counts in the loss.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tfbridge.arrays import Array, Ints, Mask, run_bounds, run_sums
from tfbridge.errors import FeatureError, RowError
from tfbridge.features.fields import Field, row_of

IGNORED_LABEL = -100  # PyTorch's cross_entropy skips it by default.
LABELS = "labels"
POSITIONS = "position_ids"
LOSS_MASKS = "loss_mask", "completion_mask", "assistant_masks"
ATTENTION_MASKS = "attention_mask", "input_mask"

_MIN_SHIFTED_LABELS = 4  # Fewer may equal the next ids by chance.


class Tokenized(NamedTuple):
    """Rows of tokens, with each token's label, attention mask and position."""

    lengths: Ints
    ids: Ints
    labels: Ints
    attention: Ints | None = None  # 0 for stored padding. None if no row has a mask.
    positions: Ints | None = None  # -1 in a row that has none. None if no row has any.

    def where(self, is_kept: Mask) -> Tokenized:
        """Return the same rows, with only the tokens for which `is_kept` is true."""
        return Tokenized(
            lengths=run_sums(is_kept.astype(np.int64), self.lengths),
            ids=self.ids[is_kept],
            labels=self.labels[is_kept],
            attention=None if self.attention is None else self.attention[is_kept],
            positions=None if self.positions is None else self.positions[is_kept],
        )

    def without_padding(self) -> Tokenized:
        """Return the same rows, without stored padding. No mask hides it in the packed form."""
        if self.attention is None or self.attention.all():
            return self
        return self.where(self.is_text())

    def truncated(self, length: int) -> Tokenized:
        """Return the first `length` tokens of each row."""
        if (self.lengths <= length).all():
            return self
        return self.where(self.token_indices() < length)

    def token_indices(self) -> Ints:
        """Return each token's index in its row."""
        row_starts = run_bounds(self.lengths)[:-1]
        return np.arange(len(self.ids)) - np.repeat(row_starts, self.lengths)

    def is_text(self) -> Mask:
        """Return whether each token is text, and not stored padding."""
        if self.attention is None:
            return np.ones(len(self.ids), bool)
        return np.not_equal(self.attention, 0)

    def refuse(self, is_wrong: Mask, problem: str) -> None:
        """Raise `RowError` for the row of the first token that `is_wrong`, if there is one."""
        if is_wrong.any():
            row = row_of(int(is_wrong.argmax()), [self.lengths])
            raise RowError(row, FeatureError(problem))


class _TokenFeature(NamedTuple):
    """One feature's value for each token, and whether the token's record has that feature."""

    key: str
    values: Ints
    is_stored: Mask


def is_mask_key(key: str) -> bool:
    """Return whether a feature is named like a mask."""
    return key.lower().endswith(("mask", "masks"))


def read_tokens(ids: Field, stored: Mapping[str, Field], labels_key: str | None) -> Tokenized:
    """Combine the ids with the other `stored` features, or raise `RowError`.

    A `labels_key` that is among them decides alone which tokens are learned.
    """
    tokens = Tokenized(lengths=ids.lengths[0], ids=ids.values, labels=ids.values)
    if not stored:
        return tokens
    features = {
        key: _align_with_tokens(tokens, key, field, is_required=key == labels_key)
        for key, field in stored.items()
    }
    tokens = tokens._replace(attention=_combine_attention_masks(tokens, features))
    if POSITIONS in features:
        positions = features[POSITIONS]
        tokens = tokens._replace(positions=np.where(positions.is_stored, positions.values, -1))
    label_keys = [LABELS, *LOSS_MASKS] if labels_key is None else [labels_key]
    label_sources = [features[key] for key in label_keys if key in features]
    tokens = tokens._replace(labels=_combine_labels(tokens, label_sources))
    if labels_key is None and LABELS in features:
        _refuse_shifted_labels(tokens)
    return tokens


def is_document_start(positions: Array) -> Mask:
    """Return whether each position but the first starts another document."""
    return np.less_equal(positions[1:], positions[:-1])


def _align_with_tokens(
    tokens: Tokenized, key: str, field: Field, is_required: bool
) -> _TokenFeature:
    """Return a feature's value for every token, which is 0 in the records that lack it.

    A record must have a whole number for every token or, unless the feature `is_required`, none.
    """
    (counts,) = field.lengths
    row_has_feature = (counts > 0) | is_required
    has_wrong_count = row_has_feature & (counts != tokens.lengths)
    if has_wrong_count.any():
        row = int(has_wrong_count.argmax())
        noun = "value" if is_mask_key(key) or key == POSITIONS else "label"
        problem = f"a {noun} for each of {tokens.lengths[row]} tokens, found {counts[row]}"
        advice = "Read such records with features=, in place of Tokens."
        if key in (LABELS, *LOSS_MASKS):
            advice += " To learn every token instead, set labels_key to the key of the ids."
        raise RowError(row, FeatureError(f"feature {key!r}: expected {problem}. {advice}"))
    is_stored = np.repeat(row_has_feature, tokens.lengths)
    stored = np.zeros(len(is_stored), field.values.dtype)
    stored[is_stored] = field.values
    values = np.nan_to_num(stored).astype(np.int64, copy=False)
    problem = "expected whole numbers, found others. Read it with features=, in place of Tokens."
    tokens.refuse(values != stored, f"feature {key!r}: {problem}")
    return _TokenFeature(key, values, is_stored)


def _combine_attention_masks(
    tokens: Tokenized, features: Mapping[str, _TokenFeature]
) -> Ints | None:
    """Return each record's attention mask, under either key, or ones for a record that has none."""
    masks = [features[key] for key in ATTENTION_MASKS if key in features]
    if not masks:
        return None
    first = masks[0]
    last = masks[-1]
    masks_differ = (first.values != 0) != (last.values != 0)
    tokens.refuse(
        first.is_stored & last.is_stored & masks_differ,
        f"{first.key!r} and {last.key!r} hide different tokens. Read the one that you mean with "
        "features=, in place of Tokens.",
    )
    return np.where(first.is_stored, first.values, np.where(last.is_stored, last.values, 1))


def _combine_labels(tokens: Tokenized, sources: list[_TokenFeature]) -> Ints:
    """Return the labels that stored labels and loss masks give. Stored padding is never learned.

    Raise if two sources in one record disagree on which tokens are learned.
    """
    is_text = tokens.is_text()
    labels = tokens.ids
    earlier: list[tuple[_TokenFeature, Mask]] = []
    for source in sources:
        if is_mask_key(source.key):
            problem = "expected a mask of 0 and 1, found other values. Choose with labels_key=."
            is_not_binary = (source.values < 0) | (source.values > 1)
            tokens.refuse(is_not_binary, f"feature {source.key!r}: {problem}")
            is_learned = source.values == 1
            labels = np.where(source.is_stored & ~is_learned, IGNORED_LABEL, labels)
        else:
            is_learned = source.values != IGNORED_LABEL
            labels = np.where(source.is_stored, source.values, labels)
        for other, is_learned_by_other in earlier:
            is_in_both = is_text & source.is_stored & other.is_stored
            tokens.refuse(
                is_in_both & (is_learned != is_learned_by_other),
                f"{other.key!r} and {source.key!r} disagree on which tokens to learn. Choose one "
                f'with labels_key="{other.key}" or labels_key="{source.key}".',
            )
        earlier.append((source, is_learned))
    return np.where(is_text, labels, IGNORED_LABEL)


def _refuse_shifted_labels(tokens: Tokenized) -> None:
    """Raise for a row whose labels are the next ids, which a model would shift a second time."""
    lengths = tokens.lengths
    has_next_token = tokens.token_indices() < np.repeat(lengths - 1, lengths)
    is_compared = (tokens.labels != IGNORED_LABEL) & has_next_token

    def count_by_row(is_counted: Mask) -> Ints:
        return run_sums((is_compared & is_counted).astype(np.int64), lengths)

    differs_from_ids = count_by_row(tokens.labels != tokens.ids) >= _MIN_SHIFTED_LABELS
    equals_next_ids = count_by_row(tokens.labels != np.roll(tokens.ids, -1)) == 0
    is_shifted = differs_from_ids & equals_next_ids
    tokens.refuse(
        np.repeat(is_shifted, lengths),
        "feature 'labels' holds each token's next id, and Hugging Face's models would shift it "
        'again. To use it as it is, pass labels_key="labels". For labels that are not shifted, set '
        "labels_key to the key of the ids.",
    )
