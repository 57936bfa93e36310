import gzip
import json
import random
from pathlib import Path

import pytest
from support import contents, numbered, stored_ids, write

from tfbridge import CorruptRecordError, read_records, rebalance
from tfbridge.tools.rebalance import rebalancing


@pytest.fixture
def training_file(cli):
    return write(Path("d/train/train.tfrecords"), ({"id": n} for n in range(14)))


def parts():
    return {
        name: stored_ids(f"d/train/{name}") for name in contents(Path("d/train")) if "/" in name
    }


def test_split_has_a_directory_for_each_local_gpu(cli, training_file, tool_backend):
    flags = "--data-dir", "d", "--gpus-per-host", 2, "--num-of0instances", 3
    message = cli("split", *flags, code=2)
    assert all(part in message for part in ("14 records", "6 equal parts", "--remainder drop"))
    assert "Left out the last 2" in cli("split", *flags, "--remainder", "drop")
    assert parts() == {f"{p // 3}/train_{p}.tfrecords": [2 * p, 2 * p + 1] for p in range(6)}

    flags = "--data_dir", "d", "--num-of-instances", 3, "--remainder", "spread"
    assert "--overwrite" in cli("split", *flags, code=2)
    cli("split", *flags, "--overwrite")
    assert list(parts().values()) == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9], [10, 11, 12, 13]]
    assert sorted(path.name for path in Path("d/train").iterdir()) == ["0", "train.tfrecords"]


def test_split_needs_a_record_for_each_part(cli, training_file):
    flags = "--gpus-per-host", 15, "--remainder", "spread"
    assert "too few for 15 parts" in cli("split", "--data-dir", "d", *flags, code=2)
    assert "e/train/train.tfrecords does not exist" in cli("split", "--data-dir", "e", code=2)


def test_rebalance_keeps_the_originals_names_and_defaults(cli):
    numbered(Path("in"), 300, 0, 5)
    report = json.loads(cli("rebalance", "--input_path", "in/p*", "--output_path", "o/x", "--json"))
    assert list(contents(Path("o"))) == [f"x-{n:05d}-of-00256tfrecord" for n in range(256)]
    assert {len(stored_ids(file)) for file in report["files"]} == {1, 2}
    assert stored_ids("o") == list(range(report["records"])) == list(range(305))


@pytest.mark.parametrize("count", [1, 7, 90])
def test_any_payloads_pass_through_in_order(tmp_path, tool_backend, count):
    rng = random.Random(0)
    payloads = [rng.randbytes(rng.choice([0, 1, 30, 84, 700])) for _ in range(80)]
    for number, compression in enumerate([None, "gzip", "zlib", None]):
        write(tmp_path / "in" / str(number), payloads[20 * number :][:20], compression)
    files = rebalance(tmp_path / "in", tmp_path / "x", count, suffix=".gz")["files"]
    assert list(read_records(files)) == payloads
    assert gzip.decompress(Path(files[0]).read_bytes())
    sizes = [len(list(read_records(file))) for file in files]
    assert (len(sizes), max(sizes) - min(sizes)) == (count, int(count > 1))


def test_any_damage_stops_it_before_anything_is_written(tmp_path, tool_backend):
    path = numbered(tmp_path / "in", 5) / "part-0"
    whole = path.read_bytes()
    for at in range(len(whole)):
        flipped = whole[:at] + bytes([whole[at] ^ 0x80]) + whole[at + 1 :]
        for damaged in [flipped, whole[:at]] if at % (len(whole) // 5) else [flipped]:
            path.write_bytes(damaged)
            with pytest.raises(CorruptRecordError, match=f"record {at * 5 // len(whole)} "):
                rebalance(path, tmp_path / "out" / "x", 2)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("rows", ["1\n", "1\n2\n3\n"])
def test_input_that_changes_between_the_passes(cli, monkeypatch, rows):
    Path("a.csv").write_text("1\n2\n")
    count = rebalancing.count
    monkeypatch.setattr(
        rebalancing, "count", lambda b: (count(b), Path("a.csv").write_text(rows))[0]
    )
    flags = "--input-path", "a.csv", "--output-path", "o/x", "--filetype", "csv"
    assert "changed while it was read" in cli("rebalance", *flags, code=1)
    assert contents(Path("o")) == {}
