import os

import pytest
from support import contents, fork_code, stored_ids

from tfbridge import ShardedWriter, read_records


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_by_count(tmp_path, compression):
    with ShardedWriter(
        tmp_path / "x", num_shards=3, suffix=".r", compression=compression
    ) as writer:
        for number in range(7):
            writer.write({"id": number})
        assert all(name.startswith(".") for name in os.listdir(tmp_path))
    assert sorted(os.listdir(tmp_path)) == [f"x-0000{n}-of-00003.r" for n in range(3)]
    assert [stored_ids(path) for path in writer.paths] == [[0, 3, 6], [1, 4], [2, 5]]


def test_by_size(tmp_path):
    with ShardedWriter(tmp_path / "x", max_shard_bytes=100) as writer:
        for size in 200, 34, 34, 0, 300, 1:
            writer.write(bytes(size))
    sizes = [list(map(len, read_records(path))) for path in writer.paths]
    assert sizes == [[200], [34, 34], [0], [300], [1]]
    assert writer.paths[-1].endswith("x-00004-of-00005")


def test_an_error_or_a_forgotten_close_leaves_nothing(tmp_path):
    with pytest.raises(KeyError), ShardedWriter(tmp_path / "x", num_shards=2) as writer:
        writer.write(bytes(5 << 20))
        raise KeyError
    with pytest.raises(ValueError, match="earlier error"):
        writer.close()
    with pytest.warns(UserWarning, match="never closed"):
        ShardedWriter(tmp_path / "x", num_shards=2).write(bytes(5 << 20))
    assert contents(tmp_path) == {}


def test_more_shards_than_descriptors(tmp_path):
    code = """
        import resource, sys, tfbridge
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        with tfbridge.ShardedWriter(sys.argv[1], num_shards=100) as writer:
            for number in range(100):
                writer.write({"id": number})
    """
    fork_code(code, tmp_path / "x")
    assert stored_ids(tmp_path) == list(range(100))


@pytest.mark.parametrize(
    ("prefix", "options", "message"),
    [
        ("x", {}, "one of num_shards and max_shard_bytes"),
        ("x", {"num_shards": 0}, "at least 1"),
        ("", {"num_shards": 1}, "start of visible file names"),
    ],
)
def test_bad_arguments(tmp_path, prefix, options, message):
    with pytest.raises(ValueError, match=message):
        ShardedWriter(f"{tmp_path}/{prefix}", **options)
