import gzip
import logging

import numpy as np
import psutil
import pytest
from support import (
    ID,
    drained,
    encoded,
    fork_code,
    ids,
    image_records,
    numbered,
    picture,
    plain,
    shards,
    write,
    write_unchecked,
)
from torch.utils.data import DataLoader

from tfbridge import (
    CorruptRecordError,
    FeatureError,
    ImageNet,
    Loader,
    decode_image,
    encode_example,
)
from tfbridge.records.sources.fetch import Fetcher
from tfbridge.records.sources.sequential import Cursor


def damaged(directory, count, *victims, within=20):
    path = write(directory / "f", ({"id": 1000 + n} for n in range(count)))
    data = bytearray(path.read_bytes())
    for victim in victims:
        data[victim * len(data) // count + within] ^= 0x40
    path.write_bytes(data)
    return path


def skipping(path, **options):
    return shards(path, on_error="skip", **options)


@pytest.mark.slow
def test_any_one_byte_costs_only_its_record(tmp_path, backend):
    for within in range(len(damaged(tmp_path, 5).read_bytes()) // 5):
        for victim in (0, 2, 4) if backend == "numba" else (2,):
            path = damaged(tmp_path, 5, victim, within=within)
            dataset = skipping(path, remainder="uneven", batch_size=2, backend=backend)
            assert ids(dataset) == [1000 + n for n in range(5) if n != victim]
            assert dataset.num_skipped == 1
            with pytest.raises(CorruptRecordError):
                list(shards(path))


@pytest.mark.parametrize("shuffle", [False, "stream"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_bytes_that_were_lost_added_or_cut_off(tmp_path, shuffle, compress):
    whole = damaged(tmp_path, 6).read_bytes()
    size = len(whole) // 6
    for data, lost in [
        (whole[: 2 * size + 14] + whole[2 * size + 19 :], [2]),
        (whole[: 2 * size + 14] + b"added" + whole[2 * size + 14 :], [2]),
        (whole[: 2 * size] + b"abc" + whole[2 * size :], []),
        (whole[: 4 * size + 3], [4, 5]),
    ]:
        (tmp_path / "f").write_bytes(compress(data))
        found = ids(skipping(tmp_path / "f", remainder="uneven", shuffle=shuffle))
        assert sorted(found) == [1000 + n for n in range(6) if n not in lost]


@pytest.mark.parametrize("shuffle", [False, "stream"])
def test_a_damaged_gzip_trailer_costs_no_record(tmp_path, shuffle):
    packed = gzip.compress(damaged(tmp_path, 6).read_bytes())
    for data in packed[:-3], packed[:-8] + b"XXXX" + packed[-4:]:
        (tmp_path / "f").write_bytes(data)
        dataset = skipping(tmp_path / "f", remainder="uneven", shuffle=shuffle)
        assert len(set(ids(dataset))) == 6 and dataset.num_skipped == 1


def test_the_next_readable_record_takes_the_slot(tmp_path):
    path, expected = damaged(tmp_path, 8, 2, 3, 7), [1000 + n for n in (0, 1, 4, 4, 4, 5, 6, 0)]
    assert ids(skipping(path)) == ids(skipping(path, batch_size=3)) == expected


@pytest.mark.parametrize("shuffle", [True, "stream"])
@pytest.mark.parametrize("batch_size", [None, 4])
def test_steps_stay_equal_and_masks_true(tmp_path, shuffle, batch_size):
    path, seen = damaged(tmp_path, 50, 3, 4, 30, 49), []
    options = {"shuffle": shuffle, "batch_size": batch_size, "remainder": "mask", "world_size": 3}
    for rank in range(3):
        dataset = skipping(path, rank=rank, **options)
        items = list(dataset)
        assert len(items) == len(dataset) == (5 if batch_size else 17)
        seen += [n for item, valid in items for n in item["id"][valid].reshape(-1).tolist()]
    assert sorted(seen) == [1000 + n for n in range(50) if n not in (3, 4, 30, 49)]
    dataset.set_epoch(0)
    assert plain(DataLoader(dataset, None, num_workers=2)) == plain(items)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_loader_resumes_past_a_batch_that_was_left_out_whole(tmp_path, num_workers):
    dataset = skipping(damaged(tmp_path, 10, 2, 3, 8, 9), batch_size=2, remainder="uneven")
    loader, resumed = Loader(dataset, num_workers, "cpu"), Loader(dataset)
    assert ids(batch for _, batch in zip(range(2), loader)) == [1000, 1001, 1004, 1005]
    resumed.load_state_dict(loader.state_dict())
    assert ids(resumed) == [1006, 1007] and resumed.epoch == 1


@pytest.mark.parametrize("batch_size", [None, 3])
def test_undecodable_images(tmp_path, batch_size):
    jpeg = encoded(picture(30, 40))
    path = write(tmp_path / "f", image_records([jpeg, jpeg[:-200], b"junk", jpeg]))

    def decoded(example):
        return decode_image(example["image/encoded"][0]), example["image/class/label"][0] - 1

    for transform in ImageNet(size=8), decoded:
        dataset = skipping(
            path, features=None, transform=transform, batch_size=batch_size, cache=10**6
        )
        assert [n for _, label in dataset for n in label.reshape(-1).tolist()] == [0, 3, 3, 3]
        assert dataset.num_skipped == 2


def test_skips_are_logged_and_counted_once_for_each_epoch(tmp_path, caplog):
    dataset = skipping(damaged(tmp_path, 9, 1, 2), batch_size=1)
    for epoch in range(2):
        dataset.set_epoch(epoch)
        list(dataset)
        assert dataset.num_skipped == 2
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 4
    assert "f: record 1 at byte offset" in caplog.text


@pytest.mark.slow
def test_workers_log_and_count_too(tmp_path):
    code = """
        import sys
        from support import shards
        from torch.utils.data import DataLoader
        dataset = shards(sys.argv[1], on_error="skip", batch_size=1)
        print(len(list(DataLoader(dataset, None, num_workers=2))), dataset.num_skipped)
    """
    finished = fork_code(code, damaged(tmp_path, 9, 1, 2, 6))
    assert finished.stdout == "9 3\n" and finished.stderr.count("skipped a record") == 3


@pytest.mark.parametrize(
    ("count", "victims", "limit", "is_error"),
    [
        (30, 10, None, False),
        (30, 11, None, True),
        (1100, 11, None, False),
        (30, 3, 2, True),
        (30, 15, 0.5, False),
    ],
)
def test_too_many_is_an_error(tmp_path, count, victims, limit, is_error):
    path = damaged(tmp_path, count, *range(0, 2 * victims, 2))
    loader = DataLoader(skipping(path, max_skipped=limit, batch_size=2), None, num_workers=2)
    if is_error:
        with pytest.raises(CorruptRecordError, match=f"met {victims} damaged records.*max_skipped"):
            drained(loader)
    else:
        assert len(drained(loader)) == count // 2


def test_what_is_not_damage_is_not_skipped(tmp_path):
    with pytest.raises(FeatureError):
        list(skipping(write_unchecked(tmp_path / "wrong", [{"id": 1}, {"id": 0.5}])))
    with pytest.raises(CorruptRecordError, match="no record can stand in"):
        list(skipping(damaged(tmp_path, 2, 0, 1)))
    (tmp_path / "page").write_text("<html>Not found</html>")
    with pytest.raises(CorruptRecordError, match="HTML"):
        skipping(tmp_path / "page")
    dataset = skipping(numbered(tmp_path / "data", 3))
    numbered(tmp_path / "data", 4)
    with pytest.raises(CorruptRecordError, match="has changed"):
        list(dataset)


@pytest.fixture
def fetched(monkeypatch):
    records, fetch = [], Fetcher.fetch
    monkeypatch.setattr(
        Fetcher,
        "fetch",
        lambda self, numbers: records.extend(numbers.tolist()) or fetch(self, numbers),
    )
    return records


@pytest.mark.parametrize("cache", [None, 10**6])
@pytest.mark.parametrize("features", [ID, None], ids=["specs", "all keys"])
@pytest.mark.parametrize("damage", ["crc", "malformed", "both"])
def test_many_damaged_records_in_a_batch_cost_no_second_read(
    tmp_path, fetched, monkeypatch, damage, features, cache
):
    victims = range(5, 500, 13)
    malformed = {"crc": [], "malformed": victims, "both": victims[::2]}[damage]
    junk = b"\xff" * len(encode_example({"id": 1000}))
    records = (junk if n in malformed else {"id": 1000 + n} for n in range(512))
    data = bytearray(write(tmp_path / "f", records).read_bytes())
    for victim in set(victims) - set(malformed):
        data[len(data) // 512 * victim + 20] ^= 0x40
    (tmp_path / "f").write_bytes(data)
    dataset = skipping(
        tmp_path / "f", features=features, batch_size=512, max_skipped=99, cache=cache
    )
    (batch,) = dataset
    assert np.ravel(plain(batch["id"])).tolist() == [1000 + n + (n in victims) for n in range(512)]
    assert sorted(fetched) == list(range(512)) and dataset.num_skipped == len(victims)


def test_many_records_that_a_transform_refuses_cost_few_more_calls(tmp_path):
    calls = []

    def refusing(example):
        calls.append(1)
        if example["id"] % 10 == 3:
            raise CorruptRecordError("no good")
        return example

    options = {"transform": refusing, "batch_size": 200, "max_skipped": 20, "remainder": "uneven"}
    assert ids(skipping(numbered(tmp_path, 200), **options)) == [
        n for n in range(200) if n % 10 != 3
    ]
    assert len(calls) < 2.2 * 200


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_window_that_is_all_damage_takes_stand_ins_from_the_next(tmp_path, compression):
    path = write(
        tmp_path / "f", (b"\xff" if n in (2, 3) else {"id": n} for n in range(6)), compression
    )
    for window in 1, 2:
        dataset = skipping(path, shuffle="stream", shuffle_window=window, remainder="mask")
        items = [(int(example["id"]), valid) for example, valid in dataset]
        assert sorted(n for n, valid in items if valid) == [0, 1, 4, 5]
        assert {n for n, valid in items if not valid} <= {4, 5} and len(items) == 6


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_streaming_never_loads_a_record_that_is_over_the_limit(
    tmp_path, limits, monkeypatch, compression
):
    records = ({"id": n, "pad": bytes(100_000 * (n in (0, 4, 5, 9)))} for n in range(10))
    dataset = skipping(
        write(tmp_path / "f", records, compression), shuffle="stream", remainder="uneven"
    )
    limits(record_bytes=1000)
    held, read = [], Cursor.read
    monkeypatch.setattr(Cursor, "read", lambda *a: held.append(run := read(*a)) or run)
    assert sorted(ids(dataset)) == [1, 2, 3, 6, 7, 8] and dataset.num_skipped == 4
    assert 0 < sum(len(run.data) for run in held) < 1000


def test_skipping_maps_little_address_space(tmp_path):
    kept = [skipping(numbered(tmp_path, 3))]
    before = psutil.Process().memory_info().vms
    kept += [skipping(tmp_path) for _ in range(8)]
    assert psutil.Process().memory_info().vms - before < 1 << 30


@pytest.mark.parametrize("victims", [(1,), (1, 3, 18), (0, 19)])
def test_ranks_agree_on_a_state_that_loses_nothing_when_batches_are_left_out(tmp_path, victims):
    path, intact = (
        damaged(tmp_path, 20, *victims),
        {1000 + n for n in range(20) if n not in victims},
    )

    def loaders():
        options = {"batch_size": 1, "remainder": "uneven", "world_size": 2}
        return [Loader(skipping(path, rank=rank, **options)) for rank in range(2)]

    for steps in range(1, 9):
        seen, states = [], []
        for loader in loaders():
            seen += ids(batch for _, batch in zip(range(steps), loader))
            states.append(loader.state_dict())
        assert states[0] == states[1]
        for loader in loaders():
            loader.load_state_dict(states[0])
            seen += ids(loader)
        assert set(seen) == intact and len(seen) <= len(intact) + len(victims)
