"""What one process reads, and in which order."""

import copy
import gc
import pickle
import threading

import pytest
import torch
from support import ID, drained, ids, numbered, shards, write
from torch.utils.data import ChainDataset, DataLoader

from tfbridge import FixedLen, ImageNet, TFRecordShards, encode_example

MODES = ["repeat", "drop", "mask", "uneven"]


@pytest.fixture
def data(tmp_path):
    return numbered(tmp_path, 7, 0, 1, 15)


def reader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("tfbridge")]


@pytest.mark.parametrize("batch_size", [None, 1, 4, 100])
def test_unshuffled_order_is_file_order(data, backend, batch_size):
    dataset = shards(data, batch_size=batch_size, backend=backend)
    assert ids(dataset) == list(range(23))
    assert (len(dataset), dataset.num_records) == (-(-23 // (batch_size or 1)), 23)


def test_raw_payloads(data):
    payloads = [encode_example({"id": number}) for number in range(23)]
    assert list(shards(data, "raw")) == payloads
    assert list(shards(data, "raw", batch_size=20)) == [payloads[:20], payloads[20:]]
    assert list(DataLoader(shards(data, "raw"), 20)) == [payloads[:20], payloads[20:]]


@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize("remainder", MODES)
def test_len_is_what_each_rank_yields(data, remainder, batch_size):
    for rank in range(3):
        dataset = shards(data, batch_size=batch_size, remainder=remainder, rank=rank, world_size=3)
        assert len(dataset) == sum(1 for _ in dataset)


@pytest.mark.parametrize("remainder", ["repeat", "drop", "mask"])
def test_863_records_on_4_ranks_take_equal_steps(tmp_path, remainder):
    data = numbered(tmp_path, 500, 3, 360)
    options = {"batch_size": 8, "remainder": remainder, "shuffle": True, "world_size": 4}
    steps = [sum(1 for _ in shards(data, rank=rank, **options)) for rank in range(4)]
    assert steps == [26 if remainder == "drop" else 27] * 4


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("count", [3, 23])
def test_mask_marks_each_record_once_even_with_fewer_records_than_ranks(tmp_path, count, fast):
    data, seen = numbered(tmp_path, count), []
    for rank in range(8):
        options = {"remainder": "mask", "rank": rank, "world_size": 8}
        dataset = shards(data, batch_size=2 if fast else None, **options)
        batches = list(DataLoader(dataset, None if fast else 2))
        assert len(batches) == (1 if count == 3 else 2)
        for batch, valid in batches:
            assert valid.dtype == torch.bool
            seen += batch["id"][valid].tolist()
    assert sorted(seen) == list(range(count))


def test_an_epoch_that_is_empty_on_every_rank_is_an_error(data):
    dataset = shards(data, batch_size=8, remainder="drop", rank=0, world_size=4)
    for use in len, list:
        with pytest.raises(ValueError, match=r"epoch would be empty.*23"):
            use(dataset)


def test_the_shuffle_follows_seed_and_epoch_alone(data):
    def order(epoch=0, **options):
        dataset = shards(data, shuffle=True, **options)
        dataset.set_epoch(epoch)
        return ids(dataset)

    assert sorted(order()) == list(range(23))
    assert order() == order(batch_size=5, num_threads=3) == order(backend="python")
    assert len({tuple(found) for found in (range(23), order(), order(1), order(seed=1))}) == 4


def test_a_class_sorted_file_is_mixed_from_the_first_batch(tmp_path):
    path = write(tmp_path / "f", ({"id": number // 500} for number in range(10_000)))
    batch = next(iter(shards(path, batch_size=256, shuffle=True)))
    assert len(set(ids([batch]))) >= 19


def test_set_epoch_leaves_a_running_pass_alone(data):
    dataset = shards(data, shuffle=True)
    running = iter(dataset)
    dataset.set_epoch(1)
    assert ids(running) == ids(shards(data, shuffle=True))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("compression", ["gzip", "zlib"])
def test_compression_changes_nothing(tmp_path, compression, shuffle):
    sizes = [40, 0, 3, 25, 1, 9, 30]
    (tmp_path / "plain").mkdir()
    (tmp_path / "packed").mkdir()
    plain = numbered(tmp_path / "plain", *sizes)
    packed = numbered(tmp_path / "packed", *sizes, compression=compression)
    options = {"batch_size": 4, "shuffle": shuffle, "rank": 1, "world_size": 2, "num_threads": 4}
    assert ids(shards(packed, **options)) == ids(shards(plain, **options))


def test_copies_keep_the_epoch_and_then_part_ways(data):
    dataset = shards(data, shuffle=True)
    dataset.set_epoch(3)
    copies = [copy.deepcopy(dataset), pickle.loads(pickle.dumps(dataset))]
    expected = ids(dataset)
    dataset.set_epoch(4)
    assert [ids(other) for other in copies] == [expected, expected]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: ChainDataset([dataset])])
def test_forgetting_batch_size_none_is_an_error(data, workers, wrap):
    dataset = wrap(shards(data, batch_size=4, collate_fn=tuple))
    with pytest.raises(ValueError, match=r"Use DataLoader\(dataset, batch_size=None\)"):
        drained(DataLoader(dataset, num_workers=workers))


def test_threads_end_with_the_pass(data):
    gc.collect()
    dataset = shards(data, batch_size=1, num_threads=3)
    for _ in dataset:
        assert reader_threads()
        break
    assert not reader_threads()
    list(dataset)
    assert not reader_threads()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batch_size": 2.5}, "batch_size must be an integer"),
        ({"num_threads": 0}, "num_threads must be at least 1"),
        ({"seed": None}, "seed must be an integer"),
        ({"remainder": "pad"}, "'repeat', 'drop', 'mask', 'uneven'"),
        ({"shuffle": "yes"}, "shuffle"),
        ({"backend": "rust"}, "backend"),
        ({"on_error": "ignore"}, "on_error"),
        ({"collate_fn": list}, "needs batch_size"),
        ({"rank": 1}, "rank and world_size together"),
        ({"rank": 2, "world_size": 2}, "must be below world_size"),
        ({"group": "global"}, "group must be"),
        ({"transform": ImageNet}, r"such as ImageNet\(\)"),
        ({"transform": ImageNet()}, "brings its own features"),
        ({"features": {"id": "int64"}}, "FixedLen"),
        ({"features": []}, "features"),
        ({"features": ["di"]}, r"'di' is in none of the sampled records, which have \['id'"),
        ({"cache": "1GB"}, "cache must be a number of bytes"),
    ],
)
def test_bad_arguments(data, options, message):
    with pytest.raises(ValueError, match=message):
        TFRecordShards(data, **{"features": ID, **options})


def test_examples_that_are_changed_in_place_do_not_touch_their_neighbours(tmp_path):
    path = write(tmp_path / "f", [{}, {}, {}])
    features = {"id": FixedLen((2,), "int64", [1, 2])}
    dataset = shards(path, features, transform=lambda example: example["id"].add_(1).tolist())
    assert list(dataset) == list(dataset) == [[2, 3]] * 3
