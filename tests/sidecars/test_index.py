import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT, ids, numbered, run_code, shards, write

from tfbridge import CorruptRecordError
from tfbridge.records.format import index


@pytest.fixture
def scans(monkeypatch):
    scanned, scan = [], index.scan
    monkeypatch.setattr(index, "scan", lambda shard: scanned.append(shard.path) or scan(shard))
    return scanned


def test_an_index_is_built_once_and_kept_away_from_the_data(tmp_path, cache, scans):
    numbered(tmp_path, 3, 0, 4)
    assert ids(shards(tmp_path)) == ids(shards(tmp_path)) == list(range(7))
    assert len(scans) == len(os.listdir(tmp_path)) == len(os.listdir(cache / "indexes")) == 3


def test_index_dir_serves_moved_data_and_another_cache(tmp_path, monkeypatch, scans):
    shards(numbered(tmp_path / "data", 3, 4), index_dir=tmp_path / "indexes")
    (tmp_path / "data").rename(tmp_path / "moved")
    monkeypatch.setenv("TFBRIDGE_CACHE", str(tmp_path / "unused"))
    assert ids(shards(tmp_path / "moved", index_dir=tmp_path / "indexes")) == list(range(7))
    assert len(scans) == 2
    assert not (tmp_path / "unused").exists()


def test_indexes_may_lie_beside_the_data(tmp_path):
    shards(numbered(tmp_path, 3), index_dir=tmp_path)
    assert ids(shards(tmp_path, index_dir=tmp_path)) == [0, 1, 2]


def test_a_rewritten_file_is_indexed_again_even_with_its_size_and_time(tmp_path):
    path = write(tmp_path / "f", [b"a", b"bcd"])
    status = path.stat()
    shards(path, "raw")
    write(path, [b"abc", b"d"])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert list(shards(path, "raw")) == [b"abc", b"d"]


def test_a_damaged_index_is_rebuilt(tmp_path, cache):
    shards(numbered(tmp_path, 3))
    (stored,) = (cache / "indexes").iterdir()
    whole = stored.read_bytes()
    for byte in range(len(whole)):
        for damaged in whole[:byte], whole[:byte] + bytes([whole[byte] ^ 16]) + whole[byte + 1 :]:
            stored.write_bytes(damaged)
            assert ids(shards(tmp_path)) == [0, 1, 2]
            assert stored.read_bytes() == whole


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("new_ids", [[7, 8, 9], [7]])
def test_a_file_that_changes_under_a_dataset_is_an_error(tmp_path, compression, new_ids):
    os.utime(numbered(tmp_path, 3, compression=compression) / "part-0", (1, 1))
    dataset = shards(tmp_path)
    write(tmp_path / "part-0", [{"id": number} for number in new_ids], compression)
    with pytest.raises(CorruptRecordError, match="part-0 has changed"):
        list(dataset)


def test_without_a_writable_cache(tmp_path, monkeypatch):
    data = numbered(tmp_path / "data", 5)
    monkeypatch.setenv("TFBRIDGE_CACHE", str(data / "part-0" / "below-a-file"))
    with pytest.warns(UserWarning, match="cannot store indexes"):
        assert ids(shards(data)) == list(range(5))


def test_read_only_data_is_left_untouched(tmp_path):
    data = numbered(tmp_path / "data", 5)
    (data / "part-0").chmod(0o444)
    data.chmod(0o555)
    # Root ignores the modes, so the directory's time shows whether anything was created in it.
    os.utime(data, (1, 1))
    assert ids(shards(data)) == list(range(5))
    assert data.stat().st_mtime == 1


def test_processes_that_start_together_scan_each_file_once(tmp_path, cache):
    data = numbered(tmp_path / "data", *[50] * 40)
    (tmp_path / "ready").mkdir()
    code = """
        import os, sys, time
        from tfbridge.records.format import index
        from tfbridge.records.sources import catalog
        scanned, scan = [], index.scan
        index.scan = lambda shard: (scanned.append(shard), time.sleep(0.05), scan(shard))[2]
        open(f"{sys.argv[2]}/{os.getpid()}", "w").close()
        while len(os.listdir(sys.argv[2])) < 4:
            time.sleep(0.001)
        print(catalog.Catalog(sys.argv[1]).num_records, len(scanned))
    """
    with ThreadPoolExecutor(4) as pool:
        runs = pool.map(lambda _: run_code(code, data, tmp_path / "ready"), range(4))
        counts, scanned = zip(*(map(int, result.stdout.split()) for result in runs))
    assert set(counts) == {2000}
    assert sum(scanned) == len(os.listdir(cache / "indexes")) == 40


def test_a_stored_index_of_version_1_is_used_as_it_is(tmp_path, scans):
    stored = shutil.copytree(ROOT / "tests" / "fixtures" / "index-v1", tmp_path / "stored")
    os.utime(stored / "shard", ns=(10**18, 10**18))
    assert list(shards(stored / "shard", "raw", index_dir=stored)) == [b"one", b"", b"three"]
    assert scans == []
