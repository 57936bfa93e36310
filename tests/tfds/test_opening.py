"""Names, metadata and splits."""

import json
import sys

import pytest
from prepared import MODULE, PICTURES, picture_records, prepare
from support import ids, picture, write

from tfbridge import CorruptRecordError, Frames, Loader, TFDSDataset
from tfbridge.datasets import tfds_metadata


@pytest.fixture(autouse=True)
def nothing_is_prepared(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)


@pytest.fixture
def toy(tmp_path):
    return prepare(tmp_path / "toy" / "1.0.0")


def dicts(directory, split="train", shuffle=False, **options):
    return TFDSDataset(directory, None, split, shuffle, as_supervised=False, **options)


def test_names_find_their_directory(tmp_path, monkeypatch):
    for path in "1.2.0", "1.10.0", "2.0.0", "incomplete.X_3.0.0":
        prepare(tmp_path / "my_toy" / path)
    for config in "small", "v1.1+x":
        prepare(tmp_path / "sized" / config / "1.0.0", configName=config)
    with pytest.raises(FileNotFoundError, match=r"has sized/small:1.0.0, sized/v1.1\+x:1.0.0"):
        TFDSDataset("sized", tmp_path)
    (tmp_path / "sized/.config").mkdir()
    (tmp_path / "sized/.config/metadata.json").write_text('{"default_config_name": "small"}')
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    for name, path, expected in [
        ("my_toy", tmp_path, "my_toy/2.0.0"),
        ("MyToy:1.*.*", str(tmp_path), "my_toy/1.10.0"),
        ("my_toy:1.2.0", None, "my_toy/1.2.0"),
        ("my_toy/1.2.0", tmp_path, "my_toy/1.2.0"),
        ("sized", tmp_path, "sized/small/1.0.0"),
        ("sized/v1.1+x:1.0.0", tmp_path, "sized/v1.1+x/1.0.0"),
        ("my_toy", tmp_path / "my_toy/1.2.0", "my_toy/1.2.0"),
        (None, tmp_path / "my_toy/1.2.0", "my_toy/1.2.0"),
        (tmp_path / "my_toy/1.2.0", None, "my_toy/1.2.0"),
    ]:
        assert TFDSDataset(name, path, "train").info.directory == str(tmp_path / expected)


@pytest.mark.parametrize(
    ("name", "path", "message"),
    [
        ("toy", "elsewhere", "elsewhere is not a directory"),
        ("tyo", ".", r"tyo is not prepared in .*, which has toy:1.0.0.*pip install"),
        ("toy:2.0.0", ".", "toy:2.0.0 is not prepared"),
        ("toy:1", ".", "is neither"),
        ("mnist", "toy/1.0.0", "holds toy:1.0.0, not mnist"),
        ("toy:2.*.*", "toy/1.0.0", "holds toy:1.0.0, not"),
        (None, ".", "needs a name"),
    ],
)
def test_what_is_not_there_is_named(toy, tmp_path, name, path, message):
    with pytest.raises(ValueError, match=message):
        TFDSDataset(name, tmp_path / path, "train")


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("train[3:6] + test", [3, 4, 5, 10, 11, 12]),
        ("train[25%:35%]", [2, 3]),
        ("train[-1shard]+train[:2]+train[:2]", [4, 5, 6, 7, 8, 9, 0, 1, 0, 1]),
        ("all", list(range(13))),
    ],
)
def test_splits(toy, split, expected):
    assert ids(dicts(toy, split)) == expected
    shares = [
        ids(dicts(toy, split, True, rank=r, world_size=2, remainder="uneven")) for r in (0, 1)
    ]
    assert sorted(shares[0] + shares[1]) == sorted(expected)


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ("validation", r"toy has \['train', 'test'\]"),
        ("train[:11]", "beyond the 10 examples"),
        ("train[5:5]", "selects no examples"),
        ("train[:101%]", "-100 to 100"),
        ("all[:5]", "cannot be sliced"),
        ("train[3]", "cannot read"),
        ("train[1.5:]", "cannot read"),
        (["train", "test"], "one string"),
    ],
)
def test_bad_splits(toy, split, message):
    with pytest.raises(ValueError, match=message):
        dicts(toy, split)


@pytest.mark.parametrize("count", [0, 5, 7])
def test_a_shard_that_disagrees_with_the_metadata_is_named(toy, count):
    write(toy / "toy-train.tfrecord-00001-of-00002", picture_records(range(count)))
    with pytest.raises(CorruptRecordError, match=f"00001-of-00002: expected 6 .* found {count}"):
        dicts(toy, "train[:5]")
    assert ids(dicts(toy, "train[:4]")) == [0, 1, 2, 3]


def test_damage_in_a_slice_is_placed_within_its_file(toy):
    path = toy / "toy-train.tfrecord-00001-of-00002"
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)
    with pytest.raises(CorruptRecordError) as whole:
        list(dicts(toy))
    with pytest.raises(CorruptRecordError, match="00001-of-00002: record 5 at") as sliced:
        list(dicts(toy, "train[7:]"))
    assert str(sliced.value) == str(whole.value)


def test_slices_of_shards_that_were_gzipped_in_place(toy):
    write(toy / "toy-train.tfrecord-00001-of-00002", picture_records(range(4, 10)), "gzip")
    assert sorted(ids(dicts(toy, "train[3:8]+train[-1:]", True))) == [3, 4, 5, 6, 7, 9]


def test_a_state_resumes_on_its_own_slice_only(tmp_path):
    splits = {"train": [[{"id": n} for n in range(12)]]}
    directory = prepare(tmp_path / "1.0.0", {"id": PICTURES["id"]}, splits)
    loader, same, other = (
        Loader(dicts(directory, split, True, batch_size=2))
        for split in ("train[:6]", "train[:50%]", "train[6:]")
    )
    first = next(iter(loader))
    same.load_state_dict(loader.state_dict())
    assert sorted(ids([first, *same])) == list(range(6))
    with pytest.raises(ValueError, match="other data"):
        other.load_state_dict(loader.state_dict())


def legacy(kind, content, **more):
    return {"type": MODULE + kind, "content": content, **more}


def test_the_layouts_of_metadata_give_the_same(toy):
    expected = [[picture(6, 8, n).tobytes(), n % 3] for n in range(10)]

    def check():
        dataset = TFDSDataset(toy, shuffle=False)
        assert [[image.numpy().tobytes(), int(label)] for image, label in dataset] == expected
        assert dataset.label_names() == ["a", "b c", "é"] and dataset.num_classes() == 3

    (toy / "label.labels.txt").write_bytes("a\r\nb c \n\né".encode("utf-8-sig"))
    check()
    children = {
        "id": legacy("Tensor", '{"dtype": "int32", "shape": {}}', proto_cls="TensorFeature"),
        "image": legacy("Image", {"shape": [None, None, 3], "dtype": "uint8"}),
        "label": {"pythonClassName": MODULE + "ClassLabel", "jsonFeature": {"json": "{}"}},
    }
    (toy / "features.json").write_text(json.dumps(legacy("FeaturesDict", children)))
    check()
    (toy / "features.json").unlink()
    prepare(toy, None, supervisedKeys={"input": "image", "output": "label"})
    (toy / "image.image.json").write_text('{"shape": [-1, -1, 3]}')
    check()
    assert next(iter(dicts(toy)))["id"].shape == (1,)  # Nothing says that it is a scalar.


def test_templates_and_snake_case(toy):
    (toy / "parts").mkdir()
    (toy / "toy-test.tfrecord-00000-of-00001").rename(toy / "parts/test_00000.00001")
    template = "parts/{SPLIT}_{SHARD_INDEX}.{NUM_SHARDS}"
    splits = [{"name": "test", "shard_lengths": [3], "filepath_template": template}]
    (toy / "dataset_info.json").write_text(json.dumps({"name": "toy", "splits": splits}), "utf-16")
    assert ids(dicts(toy, "test")) == [10, 11, 12]


def test_other_formats_and_flags(toy):
    with pytest.raises(ValueError, match=r'array_record files.*file_format="tfrecord"'):
        dicts(prepare(toy, fileFormat="array_record"))
    assert len(dicts(prepare(toy, fileFormat="parquet", alternativeFileFormats=["tfrecord"]))) == 10
    with pytest.raises(ValueError, match="not to be used: withdrawn"):
        dicts(prepare(toy, isBlocked="withdrawn"))
    with pytest.warns(UserWarning, match="order matters"):
        TFDSDataset(prepare(toy, disableShuffling=True))


@pytest.mark.parametrize("name", ["dataset_info.json", "features.json"])
@pytest.mark.parametrize(
    "content", ["", "[]", "{}", '{"name": "t", "splits": [3]}', "[" * 10**5], ids=len
)
def test_damaged_metadata_is_named(toy, name, content):
    (toy / name).write_text(content)
    with pytest.raises(CorruptRecordError, match=f"{name}: expected TFDS's metadata"):
        dicts(toy)


@pytest.mark.parametrize("kind", [TFDSDataset, Frames])
@pytest.mark.parametrize("name", ["mine", "data/mine", "below"])
def test_a_directory_that_exists_is_never_prepared(tmp_path, monkeypatch, kind, name):
    prepared = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "root"))
    monkeypatch.setattr(tfds_metadata, "prepare", lambda missing: prepared.append(missing) or 1 / 0)
    for directory in "mine", "data/mine", "root/below":
        write(tmp_path / directory / "shard", [{"id": 1}])
    with pytest.raises(FileNotFoundError, match=r"holds no dataset_info\.json") as error:
        kind(name)
    assert not prepared
    with pytest.raises(ZeroDivisionError):
        kind(str(error.value).split('"')[1])


def test_a_directory_of_versions_opens_its_newest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "root"))
    for version in "1.0.0", "1.2.0":
        prepare(tmp_path / "mine" / version)
    for name in "mine", "./mine", tmp_path / "mine":
        assert TFDSDataset(name).info.version == "1.2.0"
