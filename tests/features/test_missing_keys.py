"""A key that the records lack gets a hint from the keys that they have."""

import pytest
from support import write
from torchvision import transforms as T

from tfbridge import (
    EncodedImage,
    FeatureError,
    FeatureList,
    FixedLen,
    Images,
    RawArray,
    TFRecordShards,
    Tokens,
    VarLen,
    encode_sequence_example,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def path(tmp_path):
    context = {"image/class/label": 1, "token_ids": [1], **{f"other/{n}": n for n in range(40)}}
    return write(tmp_path / "f", [encode_sequence_example(context, {"frames": [[1], [2]]})])


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ({"features": {"label": FixedLen((), "int64")}}, r"keys are \['image/class/label'"),
        ({"features": {"tokenids": "int"}}, r"keys are \['token_ids'"),
        ({"features": {"frame": FeatureList("int64", ())}}, r"keys are \['frames'"),
        ({"features": {"frames": FixedLen((), "int64")}}, "stored as a feature list"),
        ({"features": {"frames": EncodedImage()}}, "stored as a feature list"),
        ({"features": {"frames": RawArray((2,), "uint8")}}, "stored as a feature list"),
        ({"features": {"token_ids": FeatureList("int64", ())}}, "stored as a plain feature"),
        ({"transform": Tokens(4)}, r"keys are \['token_ids'"),
        ({"transform": Images(T.ToTensor())}, r"keys are \['image/class/label'"),
    ],
)
def test_the_error(path, backend, options, hint):
    with pytest.raises(FeatureError, match=f"record 0 .*{hint}") as error:
        list(TFRecordShards(path, backend=backend, **options))
    assert str(error.value).count("other/") < 5


@pytest.mark.parametrize(
    ("key", "spec", "hint"),
    [
        ("tokens", VarLen("int64"), "token_ids"),
        ("frames", VarLen("int64"), "stored as a feature list"),
        ("lable", FixedLen((), "int64", -1), "image/class/label"),
        ("token_ids", FeatureList("int64"), "stored as a plain feature"),
        ("tokens", RawArray((-1,), "uint8"), "token_ids"),
    ],
)
def test_a_key_that_may_be_absent_gets_a_warning(path, key, spec, hint):
    with pytest.warns(UserWarning, match=f"{key!r} is in none of the sampled .*{hint}") as caught:
        TFRecordShards(path, {key: spec})
    assert caught[0].filename == __file__


def test_a_rare_key_gets_none(tmp_path):
    path = write(tmp_path / "f", [{"id": 0}] * 500 + [{"tags": [1]}])
    assert len(TFRecordShards(path, {"tags": VarLen("int64")})) == 501
