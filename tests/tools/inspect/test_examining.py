"""inspect, verify and index."""

import gzip
import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import (
    contents,
    encoded,
    ids,
    image_records,
    numbered,
    picture,
    serialized,
    shards,
    write,
)

import tfbridge
from tfbridge import (
    EncodedImage,
    FeatureList,
    FixedLen,
    ImageNet,
    SerializedTensor,
    TFRecordShards,
    VarLen,
    inspect_records,
    verify_records,
)
from tfbridge.records.format import index
from tfbridge.records.sources.fetch import Fetcher
from tfbridge.tools import sampling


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


def encoded_values(n):
    mask = Image.fromarray(np.full((4, 4), n, np.uint8))
    return {
        "photo": encoded(picture(8 + n, 8), ["JPEG", "PNG"][n % 2]),
        "grey": encoded(mask, "PNG"),
        "mask": encoded(mask.convert("P"), "PNG"),
        "depth": encoded(Image.fromarray(np.full((4, 4), 300 * n, np.uint16)), "PNG"),
        "matrix": serialized(np.zeros((2, 3), np.float32)),
        "points": serialized(np.zeros((n, 3), np.int16)),
        "either": serialized(np.zeros(n, ["f4", "f8"][n % 2])),
        "raw": bytes([n] * 48),
        "pixels": [bytes([65 + n])] * 12,
        "format": b"jpeg",
        "empty or not": encoded(mask) * (n % 2),
    }


SPECS = {
    "photo": EncodedImage(),
    "grey": EncodedImage(1),
    "mask": EncodedImage(0, like="pillow"),
    "depth": EncodedImage(0, "uint16", like="pillow"),
    "matrix": SerializedTensor((2, 3), "float32"),
    "points": SerializedTensor((-1, 3), "int16"),
}


def test_inspect_recognises_encoded_values(cli, tool_backend):
    printed = cli("inspect", write(Path("f"), map(encoded_values, range(4))))
    plain = dict.fromkeys(encoded_values(0), FixedLen((), "bytes"))
    assert pasted(printed) == {**plain, **SPECS, "pixels": FixedLen(12, "bytes")}
    hints = re.findall(r'"(\w+)": .* may be a RawArray, such as (.*)\.', printed)
    assert hints == [("pixels", 'RawArray((12,), "uint8")'), ("raw", 'RawArray((48,), "uint8")')]
    assert len(list(TFRecordShards("f", pasted(printed)))) == 4


@pytest.mark.parametrize("key", ["id", "matrix"])
def test_inspect_writes_the_spec_of_sequence_examples(cli, tool_backend, key):
    def record(n):
        lists = {name: [encoded_values(step)[name] for step in range(n + 1)] for name in SPECS}
        lists.update({"xy": [[1.5, 2]] * n, "words": [[b"a"] * s for s in range(n)]})
        lists.update({"mixed": [1, 0.5], "gaps": [1, None], **({"rare": [[1]]} if n else {})})
        return tfbridge.encode_sequence_example({key: n}, lists)

    printed = cli("inspect", write(Path("f"), map(record, range(4))))
    lists = {name: FeatureList(spec) for name, spec in SPECS.items()}
    lists.update(
        xy=FeatureList("float32", 2), words=FeatureList("bytes"), gaps=FeatureList("int64")
    )
    lists["rare"], context = (
        FeatureList("int64", (), allow_missing=True),
        {key: FixedLen((), "int64")},
    )
    assert pasted(printed) == ((context, lists) if key in lists else {**context, **lists})
    assert '# "mixed" is float32 and int64' in printed
    assert len(list(TFRecordShards("f", pasted(printed), batch_size=2))) == 2


def test_the_sample_is_bounded_in_bytes(cli, monkeypatch):
    fetched, fetch = [], Fetcher.fetch
    monkeypatch.setattr(
        Fetcher, "fetch", lambda *arguments: fetched.append(len(arguments[1])) or fetch(*arguments)
    )
    monkeypatch.setattr(sampling, "_BYTES_AT_ONCE", 20_000)
    path = write(Path("f"), [{"x": bytes(10_000)}] * 30)
    assert "Sampled:  9 " in cli("inspect", path, "--sample-bytes", 100_000)
    assert inspect_records(path, sample_bytes=0)["sampled"] == 4
    assert inspect_records(path, sample=0, sample_bytes=0)["sampled"] == 30
    assert max(fetched) == 2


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
