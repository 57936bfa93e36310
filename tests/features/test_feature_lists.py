import pytest
from support import plain, write
from torch.utils.data import DataLoader

from tfbridge import FeatureError, FeatureList, FixedLen, TFRecordShards, encode_sequence_example

RECORDS = [
    ({"id": 0}, {"xy": [[1.0, 2.0], [3.0, 4.0]], "ids": [[1], [], [2, 3]], "w": [[b"a", b"b"]]}),
    ({"id": 1}, {"xy": [], "w": [[], [b"c"]]}),
]
FEATURES = {
    "id": FixedLen((), "int64"),
    "xy": FeatureList("float32", (2,)),
    "ids": FeatureList("int64"),
    "w": FeatureList("bytes"),
}


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "f", (encode_sequence_example(*record) for record in RECORDS))


@pytest.mark.parametrize("is_fast", [True, False])
def test_lists_come_ragged_and_can_be_padded(path, backend, is_fast):
    dataset = TFRecordShards(path, FEATURES, backend=backend, batch_size=2 if is_fast else None)
    (batch,) = DataLoader(dataset, None if is_fast else 2)
    assert plain(batch) == {
        "id": [0, 1],
        "xy": [[[1, 2], [3, 4]], []],
        "ids": [[[1], [], [2, 3]], []],
        "w": [[[b"a", b"b"]], [[], [b"c"]]],
    }
    assert batch["xy"].padded().tolist() == [[[1, 2], [3, 4]], [[0, 0], [0, 0]]]
    assert batch["ids"].padded(value=9).tolist() == [[[1, 9], [9, 9], [2, 3]], [[9, 9]] * 3]
    assert batch["w"].padded() == [[[b"a", b"b"], [b"", b""]], [[b"", b""], [b"c", b""]]]
    assert batch["ids"].to("meta").values.values.is_meta


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"w": FeatureList("bytes", (2,))}, "record 1 .*'w': expected 2 value.* found 0"),
        ({"xz": FeatureList("float32", (2,))}, "record 0 .*'xz': expected a feature list"),
        ({"xy": FeatureList("int64")}, "record 0 .*'xy': expected int64, found float32"),
    ],
)
def test_a_list_that_does_not_fit_is_placed(path, backend, features, message):
    with pytest.raises(FeatureError, match=message):
        list(TFRecordShards(path, features, backend=backend))


def test_a_list_may_be_allowed_to_be_missing(path):
    features = {"xz": FeatureList("float32", (2,), allow_missing=True)}
    assert [example["xz"].shape for example in TFRecordShards(path, features)] == [(0, 2)] * 2
