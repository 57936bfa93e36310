import os
import pickle
import resource

import pytest
from support import fork_code, frame_header, framed, ids, numbered, shards
from torch.utils.data import DataLoader

from tfbridge import IndexedShards
from tfbridge.records.sources import catalog


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_5000_shards_with_256_descriptors(tmp_path, compression):
    one = (numbered(tmp_path / "one", 1, compression=compression) / "part-0").read_bytes()
    (tmp_path / "data").mkdir()
    for number in range(5000):
        (tmp_path / "data" / f"part-{number}").write_bytes(one)
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, before[1]))
    try:
        for shuffle in False, True, "stream":
            assert len(ids(shards(tmp_path / "data", shuffle=shuffle, batch_size=500))) == 5000
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.parametrize("moment", ["index.scan", "os.replace"])
def test_a_kill_during_indexing(tmp_path, moment):
    code = f"""
        import itertools, os, sys
        from tfbridge.records.format import index
        from tfbridge.records.sources import catalog
        calls, real = itertools.count(), {moment}
        {moment} = lambda *a: os.kill(os.getpid(), 9) if next(calls) == 11 else real(*a)
        catalog.Catalog(sys.argv[1])
    """
    assert fork_code(code, numbered(tmp_path, *[3] * 30), check=False).returncode == -9
    assert ids(shards(tmp_path)) == list(range(90))


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(catalog, "_MAX_PRIVATE_RECORDS", 0)


def test_the_offsets_of_a_large_dataset_are_not_copied_to_workers(tmp_path, large):
    (tmp_path / "f").write_bytes(framed(b"") * 20_000)
    dataset = shards(tmp_path / "f", "raw", batch_size=5000)
    assert sum(map(len, DataLoader(dataset, None, num_workers=2))) == 20_000
    assert len(pickle.dumps(dataset)) < 5000


def test_an_index_that_is_lost_before_its_first_use_is_rebuilt(tmp_path, cache, large):
    dataset = shards(numbered(tmp_path, 3, 4, 5), shuffle=True)
    first, second, _ = (cache / "indexes").iterdir()
    os.unlink(first)
    second.write_bytes(second.read_bytes()[:-1] + b"?")
    assert sorted(ids(dataset)) == list(range(12))


@pytest.mark.parametrize("private_records", [0, 100])
def test_records_beyond_4_gib(tmp_path, monkeypatch, private_records, backend):
    monkeypatch.setattr(catalog, "_MAX_PRIVATE_RECORDS", private_records)
    with open(tmp_path / "sparse", "wb") as file:
        for _ in range(3):
            file.write(frame_header(2**31))
            file.seek(2**31 + 4, os.SEEK_CUR)
        file.write(framed(b"last"))
    records = IndexedShards(tmp_path / "sparse", "raw", backend=backend)
    assert records[3] == records[3] == b"last"  # Once the file is open, a kernel reads it.


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("shuffle", [True, "stream"])
def test_a_mix_of_many_datasets_shares_one_budget_of_open_files(tmp_path, shuffle, compression):
    code = """
        import resource, sys, tfbridge
        from support import ids, shards
        from tfbridge.storage import descriptors
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        datasets = [shards(sys.argv[1]) for _ in range(40)]
        mix = tfbridge.Mix(datasets, [1] * 40, batch_size=64, shuffle=eval(sys.argv[2]))
        print(len(ids(mix)), len(descriptors._kept))
    """
    data = numbered(tmp_path, *[2] * 40, compression=compression)
    assert fork_code(code, data, repr(shuffle)).stdout == "3200 0\n"
