"""inspect, verify and index."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import contents, encoded, ids, image_records, numbered, picture, shards, write

import tfbridge
from tfbridge import FixedLen, ImageNet, TFRecordShards, VarLen, inspect_records, verify_records
from tfbridge.records.format import index


def pasted(printed):
    return eval(printed[printed.index("features = ") + 11 :], vars(tfbridge))


def test_inspect_gives_a_spec_that_reads_the_data(cli):
    odd = 'a"\\🐕\x1b'
    write(Path("d/0"), [{"n": 1, "v": [0.5] * 3, odd: b"x", "mixed": 1, "unset": None}] * 3)
    write(
        Path("d/1"), [{"n": 2, "v": [0.5] * 3, odd: [b"x", b"y"], "mixed": 1.5, "rare": 1}], "gzip"
    )
    printed = cli("inspect", "d")
    assert "2 (1 uncompressed, 1 gzip)" in printed
    assert "Records:  4, 1 to 3 in a file" in printed
    assert '# "mixed" is float32 and int64' in printed
    assert pasted(printed) == {
        "n": FixedLen((), "int64"),
        "v": FixedLen((3,), "float32"),
        odd: VarLen("bytes"),
        "rare": VarLen("int64"),
    }
    assert len(list(TFRecordShards("d", pasted(printed)))) == 4


def test_the_sample_comes_from_all_over(tmp_path):
    records = [{"a": [1, 1], **({"b": 1} if n % 10 == 5 and n > 2000 else {})} for n in range(5000)]
    report = inspect_records(write(tmp_path / "f", [*records, {"a": 1}]), sample=100)
    assert report["sampled"] == 100
    assert eval(report["spec"], vars(tfbridge)) == dict.fromkeys("ab", VarLen("int64"))
    assert inspect_records(tmp_path, sample=0)["features"]["b"]["present"] == 300


def test_records_as_json(cli):
    example = {"f": [0.1, float("nan")], "b": [b"\xff", "é\x1b\x7f"], "i": 2**63 - 1, "u": None}
    write(Path("f"), [example, tfbridge.encode_sequence_example({}, {"s": [[1]]}), b"\x08\x01", {}])
    assert list(map(json.loads, cli("inspect", "f", "--records", 3).splitlines())) == [
        {"b": [{"base64": "/w=="}, "é\x1b\x7f"], "f": [0.1, "nan"], "i": [2**63 - 1], "u": None},
        {"context": {}, "feature_lists": {"s": [[1]]}},
        {"base64": "CAE="},
    ]
    report = json.loads(cli("inspect", "f", "--json"))
    assert report["kinds"] == {"Example": 2, "SequenceExample": 1, "other": 1}
    assert report["spec"] == '"raw"'


def test_public_files(shared_data):
    expected = json.loads((shared_data / "public" / "expected.json").read_text())
    for name, facts in expected.get("files", expected).items():
        path = shared_data / "public" / name
        if isinstance(facts, dict) and "records" in facts:
            report = inspect_records(path, sample=0, records=1)
            assert report["records"] == verify_records(path)["records"] == facts["records"]
            json.dumps(report, allow_nan=False)
            features = eval(report["spec"], vars(tfbridge))
            assert not facts["records"] or list(TFRecordShards(path, features, batch_size=64))


def test_contact_sheets(cli):
    images = [encoded(picture(224, 224, seed), "PNG") for seed in range(3)]
    write(Path("d/f"), ({**record, "a/mask": images[2]} for record in image_records(images)))

    def second_cell(*flags):
        cli("inspect", "d", "--contact-sheet", "s.png", "--overwrite", *flags)
        return np.array(Image.open("s.png"))[:224, 228:452]

    np.testing.assert_array_equal(second_cell(), picture(224, 224, 1))
    np.testing.assert_array_equal(second_cell("--image-key", "a/mask"), picture(224, 224, 2))
    recipe = ImageNet(train=True, layout="HWC", dtype="uint8")
    _, (expected, _), _ = TFRecordShards("d", transform=recipe)
    np.testing.assert_array_equal(second_cell("--recipe", "resnet", "--train"), expected.numpy())
    assert "--overwrite" in cli("inspect", "d", "--contact-sheet", "s.png", code=2)
    assert "Write it elsewhere" in cli("inspect", "d", "--contact-sheet", "d/s.png", code=2)
    numbered(Path("e"), 1)
    assert "no feature that holds" in cli("inspect", "e", "--contact-sheet", "t.png", code=1)


def test_a_contact_sheet_needs_images_and_nothing_else(cli):
    write(Path("d/f"), [{"photo": encoded(picture(30, 40), "PNG")}])
    cli("inspect", "d", "--contact-sheet", "s.png", "--recipe", "resnet")
    assert Image.open("s.png").width > 224
    write(Path("e/f"), [])
    flags = "--contact-sheet", "t.png", "--image-key", "photo"
    assert "no feature that holds" in cli("inspect", "e", *flags, code=1)


def test_verify_finds_a_flip_anywhere_and_spares_the_other_records(tmp_path, tool_backend):
    path = numbered(tmp_path, 4) / "part-0"
    whole, size = path.read_bytes(), path.stat().st_size // 4
    assert verify_records(path) == {"files": 1, "records": 4, "damage": []}
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
        report = verify_records(path)
        places = [(damage["record"], damage["offset"]) for damage in report["damage"]]
        assert (report["records"], places) == (3, [(at // size, at // size * size)])


def test_verify_lists_each_place_in_each_file(cli):
    data = bytearray((numbered(Path("d"), 10) / "part-0").read_bytes())
    size = len(data) // 10
    Path("d/part-1").write_bytes(gzip.compress(data)[:-2])
    Path("d/part-2").write_text("version https://git-lfs.github.com/spec/v1")
    data[size] ^= 1
    data[4 * size - 6] ^= 1
    del data[6 * size + 20], data[-3:]
    Path("d/part-0").write_bytes(data)
    *places, summary = cli("verify", "d", code=1).splitlines()
    expected = [
        f"part-0: record 1 at byte offset {size}: the length is damaged",
        f"part-0: record 3 at byte offset {3 * size}: the payload is damaged",
        "part-0: record 6 ",
        f"part-0: record 9 at byte offset {9 * size - 1}: the file is truncated",
        "part-1: record 10 at uncompressed byte offset",
        "Git LFS pointer",
    ]
    assert [part in line for part, line in zip(expected, places)] == [True] * 6
    assert summary == "3 file(s), 16 intact records, 6 damaged place(s)"


@pytest.fixture
def forbid_scanning(monkeypatch):
    return lambda: monkeypatch.setattr(index, "scan", None)


def test_prepared_indexes_spare_the_scan(cli, forbid_scanning, cache):
    numbered(Path("d"), 5, 0, 3)
    assert "8 records of 3 file(s)" in cli(
        "index", "d", "--index-dir", "shared", "--to-text", "text"
    )
    forbid_scanning()
    assert ids(shards("d", index_dir="shared")) == list(range(8))
    cli("index", "d", "--index-dir", "converted", "--from-text", "text")
    assert contents(Path("converted")) == contents(Path("shared"))
    assert (len(contents(Path("d"))), contents(cache)) == (3, {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 20\n", "covers 20 bytes, and the file has 42"),
        ("0 22\n22 20\n", "no record of 22 bytes starts at 0"),
        ("13\t0\n8\t20\n", "line 1 should be 0 and a size"),
        ("0 20\n20 x\n", "line 2"),
    ],
)
def test_a_text_index_of_something_else_is_refused(cli, text, message):
    write(Path("a.tfrecord"), [bytes(4), bytes(6)])
    Path("a.idx").write_text(text)
    assert message in cli("index", "a.tfrecord", "--from-text", ".", code=1)


def test_index_refuses_what_it_cannot_do(cli):
    numbered(Path("d"), 2)
    Path("part-0.idx").write_text("mine")
    assert "--overwrite" in cli("index", "d", "--to-text", ".", code=2)
    assert "error" in cli("index", "d", "--index-dir", "part-0.idx", code=1)
    assert "compressed" in cli("index", write(Path("z"), [b""], "gzip"), "--to-text", "t", code=2)


def test_dalis_own_index(tmp_path, shared_data):
    theirs = shared_data / "public" / "dali-index" / "tfrecord" / "train.idx"
    sizes = [int(line.split()[1]) - 16 for line in theirs.read_text().splitlines()]
    path = write(tmp_path / "train", map(bytes, sizes))
    tfbridge.build_indexes(path, from_text=theirs.parent, to_text=tmp_path / "ours")
    assert (tmp_path / "ours" / "train.idx").read_bytes() == theirs.read_bytes()
