"""Which tokens each packed row has, and what goes with them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packing import (
    documents_in,
    in_any_order,
    numbered_documents,
    packed,
    row_of,
    split_rows,
    tokens_in,
    write_documents,
)
from support import BACKENDS, plain

from tfbridge import FeatureError, TFRecordShards, Tokens
from tfbridge.backends.selection import Backend
from tfbridge.errors import ArgumentError
from tfbridge.text.packing import whole_rows
from tfbridge.text.packing.fragments import PACKING_KERNELS

LENGTHS = st.lists(st.integers(0, 40), min_size=1, max_size=150).filter(any)


@pytest.mark.parametrize("backend", BACKENDS)
def test_documents_are_cut_into_full_rows(tmp_path, backend):
    paths = write_documents(tmp_path, [[1, 2, 3], [], [4, 5, 6, 7, 8, 9], [10, 11]], 2)
    dataset = packed(paths, 4, recipe={"pad_id": 99}, batch_size=3, backend=backend)
    assert (dataset.num_records, len(dataset)) == (3, 1)
    assert plain(list(dataset)) == [
        {
            "input_ids": [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 99]],
            "position_ids": [[0, 1, 2, 0], [0, 1, 2, 3], [0, 0, 1, 0]],
            "labels": [[-100, 2, 3, -100], [-100, 6, 7, 8], [-100, -100, 11, -100]],
        }
    ]


@settings(max_examples=30)
@given(LENGTHS, st.integers(1, 30), st.integers(1, 5), st.sampled_from(["python", "numba"]))
def test_split_rows_are_the_documents_end_to_end(
    tmp_path_factory, lengths, length, num_shards, backend
):
    documents = numbered_documents(lengths)
    paths = write_documents(tmp_path_factory.mktemp("rows"), documents, num_shards)
    expected = split_rows(documents, length)
    assert plain(list(packed(paths, length, backend=backend))) == expected
    assert in_any_order(packed(paths, length, shuffle=True)) == in_any_order(expected)


@pytest.mark.parametrize("count", [63, 64, 65, 128])
def test_rows_span_any_number_of_empty_documents(tmp_path, count):
    documents = [[], [1]] + [[]] * (count - 4) + [[2, 3], []]
    assert plain(list(packed(write_documents(tmp_path, documents), 2))) == split_rows(documents, 2)


@settings(max_examples=30)
@given(LENGTHS, st.integers(1, 5), st.sampled_from(["python", "numba"]))
def test_whole_records_keep_their_labels(tmp_path_factory, lengths, num_shards, backend):
    documents = numbered_documents(lengths)
    labels = [[-100 if token % 3 else token + 7 for token in ids] for ids in documents]
    records = [{"input_ids": ids, "labels": own} for ids, own in zip(documents, labels)]
    paths = write_documents(tmp_path_factory.mktemp("rows"), records, num_shards)
    rows = list(packed(paths, 40, split=False, shuffle=True, backend=backend))
    found = [pair for row in rows for pair in zip(documents_in(row), documents_in(row, "labels"))]
    assert sorted(found) == [(ids, [-100, *own[1:]]) for ids, own in zip(documents, labels) if ids]
    assert all((row["labels"][row["input_ids"] == 0] == -100).all() for row in rows)


def textbook_best_fit(lengths, capacity):
    """The room that is left in each row."""
    rooms = []
    for length in sorted(lengths, reverse=True):
        room = min((room for room in rooms if room >= length), default=capacity)
        if room < capacity:
            rooms.remove(room)
        rooms.append(room - length)
    return sorted(rooms)


@given(st.lists(st.integers(1, 50), min_size=1, max_size=80))
def test_best_fit_is_the_textbook_one_on_both_backends(lengths):
    lengths = np.array(lengths)
    results = [
        Backend(name).load(PACKING_KERNELS).best_fit(lengths, 50) for name in ("python", "numba")
    ]
    assert plain(results[0]) == plain(results[1])
    order, sizes = results[0]
    rooms = [50 - row.sum() for row in np.split(lengths[order], np.cumsum(sizes)[:-1])]
    assert sorted(rooms) == textbook_best_fit(lengths.tolist(), 50)
    assert sorted(order) == list(range(len(lengths)))


@pytest.mark.parametrize(("median", "sigma"), [(20, 1.0), (40, 0.8), (60, 1.2)])
def test_best_fit_wastes_under_2_percent(tmp_path, median, sigma):
    lengths = np.random.default_rng(0).lognormal(np.log(median), sigma, 8000).clip(1, 256)
    paths = write_documents(tmp_path, [[1] * int(length) for length in lengths], 50)
    dataset = packed(paths, 256, split=False, batch_size=64)
    assert len(tokens_in(dataset)) == lengths.astype(int).sum() > 0.98 * 256 * dataset.num_records


def test_whole_rows_do_not_depend_on_the_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(whole_rows, "_BLOCK_ROWS", 3)
    documents = numbered_documents(np.random.default_rng(0).integers(0, 17, 200))
    few, many = (write_documents(tmp_path / str(n), documents, n) for n in (1, 23))
    assert plain(list(packed(few, 16, False))) == plain(list(packed(many, 16, False)))


def test_a_chat_stays_one_document(tmp_path):
    paths = write_documents(tmp_path, [[5, 2, 6, 2], [7, 2]])
    expected = [row_of([[5, 2, 6, 2], [7, 2]], 8)]
    assert plain(list(packed(paths, 8, split=False))) == expected
    with pytest.warns(UserWarning, match="not after eos_id"):
        assert plain(list(packed(paths, 8, False, {"eos_id": 2}))) == expected


def test_a_record_that_is_too_long_is_refused_or_truncated(tmp_path):
    records = [{"input_ids": [1, 2]}, {"input_ids": [3, 4, 5, 6, 7], "loss_mask": [0, 0, 1, 1, 1]}]
    paths = write_documents(tmp_path, records)
    with pytest.raises(FeatureError, match=r"part-0: record 1 .* at most 4 tokens, found 5"):
        packed(paths, 4, split=False)
    first, second = plain(list(packed(paths, 4, False, {"truncate": True})))
    assert first == row_of([[1, 2]], 4)
    assert (second["input_ids"], second["labels"]) == ([3, 4, 5, 6], [-100, -100, 5, 6])
    assert tokens_in(packed(paths, 4, True, {"truncate": True})) == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("backend", BACKENDS)
def test_stored_masks_padding_and_positions_survive_a_cut(tmp_path, backend):
    records = [
        {"input_ids": [9, 9, 1, 2, 3], "attention_mask": [0, 0, 1, 1, 1]},
        {"input_ids": [9, 9], "attention_mask": [0, 0]},
        {"input_ids": [4, 5, 6, 7], "completion_mask": [0, 0, 0, 1]},
        {"input_ids": [8, 10, 11, 12, 13], "position_ids": [0, 1, 2, 0, 1]},
    ]
    (batch,) = packed(write_documents(tmp_path, records), 4, batch_size=3, backend=backend)
    assert plain(batch) == {
        "input_ids": [[1, 2, 3, 4], [5, 6, 7, 8], [10, 11, 12, 13]],
        "position_ids": [[0, 1, 2, 0], [0, 1, 2, 0], [0, 1, 0, 1]],
        "labels": [[-100, 2, 3, -100], [-100, -100, 7, -100], [-100, 11, -100, 13]],
    }


def test_positions_that_packing_would_lose_are_refused(tmp_path):
    paths = write_documents(tmp_path, [[1], {"input_ids": [2, 3], "position_ids": [5, 6]}])
    with pytest.raises(FeatureError, match=r"record 1 .*'position_ids': expected 0, 1, 2"):
        packed(paths, 4)


def test_a_record_without_the_key_is_refused_and_the_advice_works(tmp_path):
    paths = write_documents(tmp_path, [[1, 2], {"other": [5]}, [3]])
    dataset = TFRecordShards(paths, transform=Tokens(4))
    with pytest.raises(
        FeatureError, match=r"record 1 .*select\(dataset.lengths\('input_ids'\) > 0"
    ):
        dataset.packed()
    assert tokens_in(dataset.select(dataset.lengths("input_ids") > 0).packed()) == [1, 2, 3]
    with pytest.raises(FeatureError, match=r"'ids' is in none of the sampled .*\['input_ids'"):
        packed(paths, 4, recipe={"key": "ids"})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda paths: TFRecordShards(paths).packed(), "transform=Tokens"),
        (lambda paths: packed(paths, None), "Give Tokens a seq_length"),
        (lambda paths: packed(paths, 4, 2048), "split must be True or False, not 2048"),
        (lambda paths: packed(paths, 4).packed(), "packed already"),
        (lambda paths: packed(paths, 4).column("input_ids"), "before packed"),
        (lambda paths: packed(paths, 4).lengths("input_ids"), "before packed"),
        (lambda paths: tokens(paths).weighted([1, 2]).packed(), "weight those in a Mix"),
        (lambda paths: tokens(paths).bucketed([1, 2]).packed(), "drop bucketed"),
        (lambda paths: tokens(paths).select([1]).packed(), "empty in all 1 records"),
        (lambda paths: tokens(paths).select([1]).packed(False), "empty in all 1 records"),
    ],
)
def test_misuse_is_refused(tmp_path, call, message):
    with pytest.raises(ArgumentError, match=message):
        call(write_documents(tmp_path, [[1, 2], []]))


def tokens(paths):
    return TFRecordShards(paths, transform=Tokens(4))
