"""Records with many features that are alike, which are parsed and handed on together."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from support import plain, write
from torch.utils.data import DataLoader

from tfbridge import (
    FeatureError,
    FixedLen,
    IndexedShards,
    Loader,
    Ragged,
    TFRecordShards,
    VarLen,
    encode_example,
)

NUM_RECORDS = 24
BATCH = 8
LISTS = [f"ids_{number}" for number in range(40)]
FLOAT_LISTS = [f"weights_{number}" for number in range(17)]
SCALARS = [f"count_{number}" for number in range(20)]
PAIRS = [f"pair_{number}" for number in range(16)]
FEATURES = {
    **dict.fromkeys(LISTS, VarLen("int64")),
    "name": FixedLen((), "bytes"),
    **dict.fromkeys(SCALARS, FixedLen((), "int64", default=-7)),
    **dict.fromkeys(FLOAT_LISTS, VarLen("float32")),
    **dict.fromkeys(PAIRS, FixedLen((2,), "float32")),
}


def make_records():
    rng = np.random.default_rng(0)

    def integers(count):
        return (rng.integers(-(2**63), 2**63, count) >> rng.integers(0, 64, count)).tolist()

    records = []
    for number in range(NUM_RECORDS):
        record = {key: integers(rng.integers(1, 5)) for key in LISTS if rng.random() < 0.5}
        record.update({key: integers(1) for key in SCALARS if rng.random() < 0.8})
        record.update({key: [number / 4] * 3 for key in FLOAT_LISTS if rng.random() < 0.5})
        record.update({key: [number / 2, float(place)] for place, key in enumerate(PAIRS)})
        record["name"] = b"%d" % number
        keys = rng.permutation(list(record)).tolist() if number % 3 else record
        records.append({key: record[key] for key in keys})
    return records


RECORDS = make_records()


def expected_batch(first):
    records = RECORDS[first : first + BATCH]
    batch = {key: [record.get(key, []) for record in records] for key in FEATURES}
    batch.update({key: [record.get(key, [-7])[0] for record in records] for key in SCALARS})
    return batch


EXPECTED = [expected_batch(first) for first in range(0, NUM_RECORDS, BATCH)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("wide") / "f", RECORDS)


def opened(path, **options):
    return TFRecordShards(path, FEATURES, batch_size=BATCH, **options)


@pytest.fixture
def batch(path):
    return next(iter(opened(path)))


def test_each_feature_has_its_own_values_in_the_order_of_the_spec(path, backend):
    batches = list(opened(path, backend=backend))
    assert plain(batches) == EXPECTED
    assert list(batches[0]) == list(FEATURES)


def test_single_examples_and_random_access(path):
    expected = [
        {key: rows[row] for key, rows in batch.items()}
        for batch in EXPECTED
        for row in range(BATCH)
    ]
    assert plain(list(TFRecordShards(path, FEATURES))) == expected
    assert plain(IndexedShards(path, FEATURES)[13]) == expected[13]


def test_a_cache_gives_the_same_in_its_second_epoch(path):
    dataset = opened(path, cache=1 << 24)
    assert plain(list(dataset)) == plain(list(dataset)) == EXPECTED
    assert dataset.cached_bytes


@pytest.mark.parametrize(
    ("key", "value"),
    [("pair_11", [1.0]), ("pair_0", None), ("count_19", [1, 2]), ("ids_7", [0.5])],
)
def test_an_error_names_the_feature_and_the_record(tmp_path, backend, key, value):
    records = copy.deepcopy(RECORDS)
    records[13][key] = value
    if value is None:
        del records[13][key]
    path = write(tmp_path / "f", map(encode_example, records))
    with pytest.raises(FeatureError, match=f"(?s)record 13 .*'{key}'"):
        list(opened(path, backend=backend))


@pytest.mark.parametrize(
    "load",
    [
        lambda dataset: DataLoader(dataset, batch_size=None, num_workers=2),
        lambda dataset: Loader(dataset, num_workers=2),
    ],
)
def test_workers_send_a_batch_in_a_few_pieces(path, load, monkeypatch):
    import multiprocessing.resource_sharer as sharer

    handles = []
    detach = sharer.DupFd.detach
    monkeypatch.setattr(sharer.DupFd, "detach", lambda fd: handles.append(fd) or detach(fd))
    batches = list(load(opened(path)))
    assert plain(batches) == EXPECTED
    assert list(batches[0]) == list(FEATURES)
    assert 0 < len(handles) <= 6 * len(batches)


def test_a_gpu_gets_a_batch_in_a_few_copies(path, gpu):
    batches = list(Loader(opened(path), device="cuda"))
    assert plain(batches) == EXPECTED
    if gpu:
        assert len(gpu.copies) <= 6 * len(batches)
    else:
        assert batches[0]["ids_3"].values.is_cuda and batches[0]["count_3"].is_cuda


def test_moving_each_list_in_a_loop_copies_them_once(batch, gpu):
    moved = {key: batch[key].pin_memory().to("cuda") for key in LISTS}
    assert plain(moved) == {key: EXPECTED[0][key] for key in LISTS}
    assert not gpu or len(gpu.copies) == 2


def test_an_edit_is_seen_in_a_later_conversion_and_by_no_other_feature(batch):
    batch["ids_0"].to(torch.float64)
    batch["ids_1"].values.fill_(5)
    assert set(batch["ids_1"].to(torch.float64).values.tolist()) == {5}
    others = [key for key in LISTS if key != "ids_1"]
    assert [plain(batch[key]) for key in others] == [EXPECTED[0][key] for key in others]


def test_two_conversions_of_one_feature_share_nothing(batch):
    first = batch["weights_1"].to(torch.float64)
    second = batch["weights_1"].to(torch.float64)
    first.values.zero_()
    assert plain(second) == EXPECTED[0]["weights_1"]


def test_a_feature_is_saved_as_a_plain_ragged_without_the_others(batch):
    values = [value for row in EXPECTED[0]["ids_2"] for value in row]
    alone = Ragged(torch.tensor(values), torch.zeros(BATCH, dtype=torch.int64))
    assert len(pickle.dumps(batch["ids_2"])) < len(pickle.dumps(alone)) + 50
    stored = io.BytesIO()
    torch.save(batch, stored)
    assert b"ragged_parts" not in stored.getvalue()
    stored.seek(0)
    assert plain(torch.load(stored, weights_only=False)) == EXPECTED[0]
    assert plain(copy.deepcopy(batch)) == EXPECTED[0]


@pytest.mark.parametrize("keys", [LISTS, LISTS[::-1], LISTS[3:9] + LISTS[20:], LISTS[:1] * 2])
def test_cat_joins_the_rows_of_any_features_in_a_new_ragged(batch, keys):
    batch["ids_5"].values  # noqa: B018  (One in the middle has made its tensors.)
    joined = Ragged.cat(batch[key] for key in keys)
    assert plain(joined) == [row for key in keys for row in EXPECTED[0][key]]
    joined.values.zero_()
    assert plain(batch) == EXPECTED[0]


def test_large_results_of_cat_that_are_kept_stay_as_they_are():
    def joined(number):
        return Ragged.cat([Ragged(torch.full((20_000,), number), torch.tensor([20_000]))] * 2)

    kept = [joined(number).values[:5] for number in range(8)]
    assert [values.tolist() for values in kept] == [[number] * 5 for number in range(8)]


def test_cat_sees_values_that_were_replaced(batch):
    batch["ids_5"].values = batch["ids_5"].values % 10
    joined = Ragged.cat(batch[key] for key in LISTS)
    expected = [[value % 10 for value in row] for row in EXPECTED[0]["ids_5"]]
    assert plain(joined[5 * BATCH : 6 * BATCH]) == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([], "at least one"),
        (["ids_0", "count_0"], "not a Tensor"),
        (["count_0", "ids_0"], "not a Tensor"),
        (["ids_0", "weights_0"], "of one type"),
    ],
)
def test_cat_refuses_what_it_cannot_join(batch, keys, message):
    with pytest.raises(ValueError, match=message):
        Ragged.cat(batch[key] for key in keys)
