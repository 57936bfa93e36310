"""What a record says about each of its tokens: labels, masks and positions. `Tokens` obeys them.

Arrays hold the tokens of several rows, end to end.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tfbridge.arrays import Array, Ints, Mask, run_bounds, run_sums
from tfbridge.errors import FeatureError, RowError
from tfbridge.features.fields import Field, row_of

IGNORED_LABEL = -100  # PyTorch's cross_entropy skips it by default.
LABELS, POSITIONS = "labels", "position_ids"
LOSS_MASKS = "loss_mask", "completion_mask", "assistant_masks"
ATTENTION_MASKS = "attention_mask", "input_mask"

_MIN_SHIFTED_LABELS = 4  # Fewer may equal the next ids by chance.


class Tokenized(NamedTuple):
    """Rows of tokens, with what their records say of each."""

    lengths: Ints
    ids: Ints
    labels: Ints
    attention: Ints | None = None  # 0 for stored padding. None if no row has a mask.
    positions: Ints | None = None  # -1 in a row that has none. None if no row has any.

    def where(self, is_kept: Mask) -> Tokenized:
        """Return only some of the tokens."""
        lengths = run_sums(is_kept.astype(np.int64), self.lengths)
        arrays = [None if array is None else array[is_kept] for array in self[1:]]
        return Tokenized(lengths, *arrays)  # type: ignore[arg-type]

    def places(self) -> Ints:
        """Return each token's place in its row."""
        return np.arange(len(self.ids)) - np.repeat(run_bounds(self.lengths)[:-1], self.lengths)

    def is_text(self) -> Mask:
        """Return whether each token is text, and not stored padding."""
        if self.attention is None:
            return np.ones(len(self.ids), bool)
        return np.not_equal(self.attention, 0)

    def refuse(self, is_wrong: Mask, problem: str) -> None:
        """Raise for the row of the first token that `is_wrong`, if there is one."""
        if is_wrong.any():
            raise RowError(row_of(int(is_wrong.argmax()), [self.lengths]), FeatureError(problem))


class _Marks(NamedTuple):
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
    tokens = Tokenized(ids.lengths[0], ids.values, ids.values)
    if not stored:
        return tokens
    marks = {key: _aligned(tokens, key, field, key == labels_key) for key, field in stored.items()}
    tokens = tokens._replace(attention=_attention(tokens, marks))
    if POSITIONS in marks:
        _, positions, is_stored = marks[POSITIONS]
        tokens = tokens._replace(positions=np.where(is_stored, positions, -1))
    sources = [LABELS, *LOSS_MASKS] if labels_key is None else [labels_key]
    tokens = tokens._replace(
        labels=_labels(tokens, [marks[key] for key in sources if key in marks])
    )
    if labels_key is None and LABELS in marks:
        _refuse_shifted_labels(tokens)
    return tokens


def restarts(positions: Array) -> Mask:
    """Return whether each position but the first starts another document."""
    return np.less_equal(positions[1:], positions[:-1])


def _aligned(tokens: Tokenized, key: str, field: Field, is_required: bool) -> _Marks:
    """Spread a feature over the tokens. Each record has a value for every token, or for none."""
    (counts,) = field.lengths
    is_stored = (counts > 0) | is_required
    is_misfit = is_stored & (counts != tokens.lengths)
    if is_misfit.any():
        row = int(is_misfit.argmax())
        noun = "value" if is_mask_key(key) or key == POSITIONS else "label"
        problem = f"a {noun} for each of {tokens.lengths[row]} tokens, found {counts[row]}"
        advice = "Read such records with features=, in place of Tokens."
        if key in (LABELS, *LOSS_MASKS):
            advice += " To learn every token instead, set labels_key to the key of the ids."
        raise RowError(row, FeatureError(f"feature {key!r}: expected {problem}. {advice}"))
    is_stored = np.repeat(is_stored, tokens.lengths)
    stored = np.zeros(len(is_stored), field.values.dtype)
    stored[is_stored] = field.values
    values = np.nan_to_num(stored).astype(np.int64, copy=False)
    problem = "expected whole numbers, found others. Read it with features=, in place of Tokens."
    tokens.refuse(values != stored, f"feature {key!r}: {problem}")
    return _Marks(key, values, is_stored)


def _attention(tokens: Tokenized, marks: Mapping[str, _Marks]) -> Ints | None:
    masks = [marks[key] for key in ATTENTION_MASKS if key in marks]
    if not masks:
        return None
    first, last = masks[0], masks[-1]
    tokens.refuse(
        first.is_stored & last.is_stored & ((first.values != 0) != (last.values != 0)),
        f"{first.key!r} and {last.key!r} hide different tokens. Read the one that you mean with "
        "features=, in place of Tokens.",
    )
    return np.where(first.is_stored, first.values, np.where(last.is_stored, last.values, 1))


def _labels(tokens: Tokenized, sources: list[_Marks]) -> Ints:
    """Return the labels that the sources agree on. Stored padding is never learned."""
    is_text = tokens.is_text()
    labels = tokens.ids
    earlier: list[tuple[_Marks, Mask]] = []
    for source in sources:
        if is_mask_key(source.key):
            problem = "expected a mask of 0 and 1, found other values. Choose with labels_key=."
            tokens.refuse(
                (source.values < 0) | (source.values > 1), f"feature {source.key!r}: {problem}"
            )
            is_learned = source.values == 1
            labels = np.where(source.is_stored & ~is_learned, IGNORED_LABEL, labels)
        else:
            is_learned = source.values != IGNORED_LABEL
            labels = np.where(source.is_stored, source.values, labels)
        for other, is_learned_there in earlier:
            tokens.refuse(
                is_text & source.is_stored & other.is_stored & (is_learned != is_learned_there),
                f"{other.key!r} and {source.key!r} disagree on which tokens to learn. Choose one "
                f'with labels_key="{other.key}" or labels_key="{source.key}".',
            )
        earlier.append((source, is_learned))
    return np.where(is_text, labels, IGNORED_LABEL)


def _refuse_shifted_labels(tokens: Tokenized) -> None:
    """Raise for a row whose labels are the next ids, which a model would shift a second time."""
    lengths, ids, labels, *_ = tokens
    is_compared = (labels != IGNORED_LABEL) & (tokens.places() < np.repeat(lengths - 1, lengths))

    def count(is_counted: Mask) -> Ints:
        return run_sums((is_compared & is_counted).astype(np.int64), lengths)

    is_other_than_ids = count(labels != ids) >= _MIN_SHIFTED_LABELS
    is_shifted = is_other_than_ids & (count(labels != np.roll(ids, -1)) == 0)
    tokens.refuse(
        np.repeat(is_shifted, lengths),
        "feature 'labels' holds each token's next id, and Hugging Face's models would shift it "
        'again. To use it as it is, pass labels_key="labels". For labels that are not shifted, set '
        "labels_key to the key of the ids.",
    )
