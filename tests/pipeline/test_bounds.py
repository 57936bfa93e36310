"""What a pass holds, in records and descriptors. benchmarks/suite/bounds.py measures memory."""

import gc
import re
import tempfile
import warnings

import numpy as np
import psutil
import pytest
from prepared import prepare
from support import encoded, ids, image_records, numbered, picture, plain, shards, write

from tfbridge import CorruptRecordError, ImageNet, Loader, Mix, TFDSDataset
from tfbridge.host import prefetch
from tfbridge.pipeline import runner
from tfbridge.records.sources.sequential import Cursor


@pytest.fixture
def started(monkeypatch):
    """The jobs that passes have handed to their threads, however far those have got."""
    jobs = []

    class Tasks(list):
        def __iter__(self):
            jobs.append(self)
            return super().__iter__()

    def run_ahead(jobs, *options):
        return prefetch.run_ahead((job._replace(tasks=Tasks(job.tasks)) for job in jobs), *options)

    monkeypatch.setattr(runner, "run_ahead", run_ahead)
    return jobs


def most_ahead(dataset, started):
    started.clear()
    return max(len(started) - taken for taken, _ in enumerate(dataset, 1))


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(("read_ahead", "ahead"), [(0, 2), (1_050_000, 5), (1e9, 16)])
def test_large_records_are_read_ahead_by_their_bytes(tmp_path, started, mixed, read_ahead, ahead):
    path = write(tmp_path / "f", [bytes(100_000)] * 40)
    options = {"batch_size": 1, "num_threads": 8, "read_ahead": read_ahead}
    dataset = (
        Mix([shards(path, "raw")], [1], **options) if mixed else shards(path, "raw", **options)
    )
    assert most_ahead(dataset, started) == ahead


def test_a_few_large_records_among_many_small_ones_are_seen_coming(tmp_path, started):
    path = write(tmp_path / "f", [b""] * 2000 + [bytes(100_000)] * 20)
    batches = iter(shards(path, "raw", batch_size=1, num_threads=8, read_ahead=500_000))
    assert next(taken for taken, (value,) in enumerate(batches, 1) if value) == len(started) - 2


def test_single_examples_are_grouped_by_their_own_sizes(tmp_path, started):
    path = write(tmp_path / "f", [b""] * 2560 + [bytes(4 << 20)] * 8)
    assert len(list(shards(path, "raw"))) == 2568
    assert len(started) == 10 + 4


def test_values_that_grow_when_decoded_count_as_decoded(tmp_path, started):
    path = write(tmp_path / "f", [{"id": np.zeros(10_000, int)}] * 40)
    options = {"batch_size": 1, "num_threads": 8, "read_ahead": 400_000}
    assert most_ahead(shards(path, None, **options), started) == 4


def test_only_two_batches_of_images_are_decoded_until_one_has_been_seen(tmp_path, started):
    prepare(tmp_path / "toy")
    options = {"as_supervised": False, "batch_size": 1, "num_threads": 8, "cache": None}
    batches = iter(TFDSDataset(tmp_path / "toy", **options))
    next(batches)
    assert len(started) == 3
    assert max(len(started) - taken for taken, _ in enumerate(batches, 2)) > 2


def test_a_small_budget_gives_a_recipe_fewer_tasks_and_the_same_images(tmp_path, started):
    path = write(tmp_path / "f", image_records([encoded(picture(40, 50, n)) for n in range(64)]))
    options = {"transform": ImageNet(train=True, size=8), "batch_size": 64, "num_threads": 4}
    assert plain(shards(path, None, **options)) == plain(
        shards(path, None, read_ahead=0, **options)
    )
    assert list(map(len, started)) == [2, 1]


@pytest.mark.parametrize("value", [-1, "1 GB", 0.5, None])
def test_a_bad_budget(tmp_path, value):
    with pytest.raises(ValueError, match="read_ahead must be"):
        shards(tmp_path, read_ahead=value)


def skewed(directory, compression=None):
    """Most records are tiny, so a window sized from the mean is far too large at the end."""
    records = ({"id": n, "pad": bytes(50_000 * (n >= 200))} for n in range(260))
    return write(directory / "f", records, compression)


def test_a_window_that_is_too_large_is_not_held_where_files_can_seek(tmp_path, monkeypatch):
    options = {"shuffle": "stream", "shuffle_window": 50, "batch_size": 7}
    expected, held, read = ids(shards(skewed(tmp_path), **options)), [], Cursor.read
    monkeypatch.setattr(Cursor, "read", lambda *a: held.append(run := read(*a)) or run)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert ids(shards(tmp_path / "f", read_ahead=1e6, **options)) == expected
    assert 0 < max(len(run.data) for run in held) < 250_000


def test_elsewhere_it_warns_once_with_advice_that_works(tmp_path):
    path, options = skewed(tmp_path, "gzip"), {"shuffle": "stream", "batch_size": 7}
    with pytest.warns(UserWarning, match="over a quarter of read_ahead") as caught:
        list(shards(path, shuffle_window=50, read_ahead=4e6, **options))
    advice = re.findall(r"(shuffle_window|read_ahead)=(\d+)", str(caught.pop().message))
    assert len(advice) == 2 and not caught
    for name, value in advice:
        followed = {"shuffle_window": 50, "read_ahead": 4e6, name: int(value)}
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert sorted(ids(shards(path, **followed, **options))) == list(range(260))


@pytest.fixture
def no_collector(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("ending", ["whole", "break", "close", "error", "damage", "skip"])
@pytest.mark.parametrize("shuffle", [False, True, "stream"])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_pass_closes_its_files_however_it_ends(
    tmp_path, no_collector, compression, shuffle, ending
):
    data = numbered(tmp_path / "data", *[30] * 8, compression=compression)
    if ending in ("damage", "skip"):
        write(data / "part-3", [{"id": 1}, b"\xff", {"id": 2}], compression)

    def transform(example):
        return 1 // (ending != "error" or int(example["id"]) - 100)

    options = {"shuffle": shuffle, "shuffle_window": 16 if shuffle == "stream" else None}
    on_error = "skip" if ending == "skip" else "raise"
    dataset = shards(data, transform=transform, batch_size=4, on_error=on_error, **options)
    dataset.set_epoch(0)
    before, most, kept = psutil.Process().num_fds(), 0, []
    for source in dataset, Loader(dataset):
        dataset.set_epoch(len(kept))
        batches = iter(source)
        try:
            for step, _ in enumerate(batches):
                most = max(most, psutil.Process().num_fds())
                if step == 5 and ending in ("break", "close"):
                    break
        except (ZeroDivisionError, CorruptRecordError) as error:
            kept.append(error)  # Its traceback holds the pass's frames.
        if ending == "close":
            batches.close()
        kept.append(None if ending == "break" else batches)
        del batches
        assert psutil.Process().num_fds() == before
    assert len(kept) == (4 if ending in ("error", "damage") else 2)
    # These hold nothing open between reads, but for a spool that belongs to the dataset.
    assert most > before or (shuffle, compression) in (("stream", None), (True, "gzip"))
