import pytest
from support import drained, ids, numbered, run_code, shards
from torch.utils.data import DataLoader

from tfbridge import CorruptRecordError

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture
def data(tmp_path):
    return numbered(tmp_path, 30, 1, 12)


def epochs(dataset, loader, numbers=(0, 1, 5)):
    orders = []
    for epoch in numbers:
        dataset.set_epoch(epoch)
        orders.append([ids([batch]) for batch in loader])
    return orders


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "workers", "persistent"),
    [
        ("fork", 1, False),
        ("fork", 3, False),
        ("fork", 3, True),
        ("spawn", 2, True),
        ("forkserver", 1, True),
    ],
)
def test_workers_change_no_batch(data, method, workers, persistent):
    dataset = shards(data, batch_size=4, shuffle=True, rank=1, world_size=2)
    expected = epochs(dataset, dataset)
    options = {"multiprocessing_context": method, "persistent_workers": persistent}
    loader = DataLoader(dataset, None, num_workers=workers, **options)
    assert epochs(dataset, loader) == expected
    assert len(loader) == len(expected[0])
    assert expected[0] != expected[1]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_new_process_starts_workers_without_set_epoch(tmp_path, method):
    code = """
        import sys
        from support import ids, shards
        from torch.utils.data import DataLoader
        dataset = shards(sys.argv[1], batch_size=2)
        print(ids(DataLoader(dataset, None, num_workers=1, multiprocessing_context=sys.argv[2])))
    """
    assert run_code(code, numbered(tmp_path, 4), method).stdout == "[0, 1, 2, 3]\n"


def test_one_file_feeds_8_ranks_of_4_workers(tmp_path):
    data = numbered(tmp_path, 200)
    ranks = [
        list(DataLoader(shards(data, shuffle=True, rank=rank, world_size=8), 3, num_workers=4))
        for rank in range(8)
    ]
    assert len({len(batches) for batches in ranks}) == 1
    assert sorted(number for batches in ranks for number in ids(batches)) == list(range(200))


def test_more_workers_than_batches(data):
    assert ids(DataLoader(shards(data, batch_size=40), None, num_workers=4)) == list(range(43))


def test_a_pass_left_early_does_not_disturb_the_next(data):
    dataset = shards(data, batch_size=4, shuffle=True)
    expected = epochs(dataset, dataset, [1])
    loader = DataLoader(dataset, None, num_workers=2, persistent_workers=True)
    dataset.set_epoch(0)
    next(iter(loader))
    assert epochs(dataset, loader, [1]) == expected


def test_forking_while_a_pass_runs(data):
    dataset = shards(data, batch_size=2, num_threads=2)
    running = iter(dataset)
    first = next(running)
    assert ids(DataLoader(dataset, None, num_workers=2, timeout=60)) == list(range(43))
    assert ids([first, *running]) == list(range(43))


def test_persistent_workers_follow_a_new_rank(data, monkeypatch):
    dataset = shards(data, batch_size=4, remainder="uneven")
    loader = DataLoader(dataset, None, num_workers=2, persistent_workers=True)
    assert ids(loader) == list(range(43))
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    expected = shards(data, batch_size=4, remainder="uneven", rank=2, world_size=3)
    assert ids(loader) == ids(expected)


def test_an_error_arrives_whole(data):
    damaged = bytearray((data / "part-2").read_bytes())
    damaged[-6] ^= 1
    (data / "part-2").write_bytes(damaged)
    dataset = shards(data, batch_size=4)
    with pytest.raises(CorruptRecordError, match="part-2: record 11 ") as direct:
        list(dataset)
    with pytest.raises(CorruptRecordError) as relayed:
        drained(DataLoader(dataset, None, num_workers=2))
    assert str(direct.value) in str(relayed.value)


def test_an_empty_epoch_is_reported_by_persistent_workers(data):
    dataset = shards(data, batch_size=50, remainder="drop")
    loader = DataLoader(dataset, None, num_workers=1, persistent_workers=True, timeout=60)
    for _ in range(2):
        with pytest.raises(ValueError, match="epoch would be empty"):
            next(iter(loader))
    loader._iterator._shutdown_workers()
