"""Datasets that the real TFDS prepares here, read by both."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from offline_tfds import tfds, written
from prepared import prepare, tensor
from support import picture, plain

from tfbridge import Ragged, TFDSDataset
from tfbridge.tfds import info, splits

F = tfds.features
FEATURES = {
    "id": F.Scalar(np.int64),
    "label": F.ClassLabel(names=["no", "yes"]),
    "grey": F.Image(shape=(None, None, 1), encoding_format="jpeg"),
    "alpha": F.Image(shape=(4, 5, 4)),
    "deep": F.Image(shape=(4, None, 3), dtype=np.uint16),
    "floats": F.Image(shape=(None, None, 1), dtype=np.float32),
    "mask": F.LabeledImage(labels=["sky", "sea", "land"], shape=(4, 5, 1)),
    "video": F.Video((None, None, None, 3)),
    "clip": F.Video((2, 4, 5, 3)),
    "frames": F.Sequence(F.Image(shape=(4, 5, 3))),
    "stereo": F.Audio(shape=(None, 2), dtype=np.int16),
    "last_unknown": F.Tensor(shape=(2, None), dtype=np.uint32),
    "rows": F.Sequence(F.Tensor(shape=(None,), dtype=np.int8), length=2),
    "packed": F.Sequence(F.Tensor(shape=(2,), dtype=np.float64, encoding="zlib")),
    "grids": F.Sequence(F.Tensor(shape=(None, None), dtype=np.uint8, encoding="bytes")),
    "strings": F.Tensor(shape=(2, 2), dtype=np.str_),
    "deepest": F.Sequence(F.Sequence(F.Sequence(F.Tensor(shape=(2,), dtype=np.float32)))),
    "maybe": F.Tensor(shape=(), dtype=np.float16, optional=True),
    "maybe_double": F.Scalar(np.float64, optional=True),
    "maybe_pair": F.Tensor(shape=(2,), dtype=np.int32, optional=True),
    "maybe_strings": F.Tensor(shape=(2,), dtype=np.str_, optional=True),
    "maybe_text": F.Text(optional=True),
    "steps": F.Dataset(
        {
            "words": F.Sequence(F.Text()),
            "depth": F.Tensor(shape=(None, None), dtype=np.float32, encoding="zlib"),
            "objects": F.Sequence({"box": F.BBoxFeature(), "kind": F.ClassLabel(names=["a/b"])}),
        }
    ),
}


def example(n):
    rng, count = np.random.default_rng(n), n % 3

    def numbers(dtype, *shape, high=120):
        return rng.integers(0, high, shape).astype(dtype)

    step = {
        "words": ["é", ""][:count],
        "depth": numbers("f4", 2, n + 1),
        "objects": [{"box": F.BBox(0.0, 0.25, 0.5, 1.0), "kind": "a/b"}] * (n % 2),
    }
    return {
        "id": n,
        "label": n % 2,
        "grey": np.array(picture(9 + n, 17, n))[..., :1],
        "alpha": numbers("u1", 4, 5, 4),
        "deep": numbers("u2", 4, n + 1, 3, high=65536),
        "floats": rng.normal(size=(3, n + 1, 1)).astype("f4"),
        "mask": numbers("u1", 4, 5, 1, high=3),
        "video": numbers("u1", count + 1, 3, n + 1, 3),
        "clip": numbers("u1", 2, 4, 5, 3),
        "frames": list(numbers("u1", count, 4, 5, 3)),
        "stereo": numbers("i2", n, 2),
        "last_unknown": numbers("u4", 2, count + 1, high=2**32),
        "rows": numbers("i1", 2, count + 1),
        "packed": list(rng.normal(size=(count, 2))),
        "grids": list(numbers("u1", count + 1, 2, 3)),
        "strings": np.array([["a", ""], [str(n), "é"]], object),
        "deepest": [[list(numbers("f4", k, 2)) for k in range(1, j + 2)] for j in range(count + 1)],
        "maybe": None if n % 2 else np.float16(n),
        "maybe_double": float(n) if count else None,
        "maybe_pair": numbers("i4", 2) if count else None,
        "maybe_strings": np.array(["a", str(n)], object) if count else None,
        "maybe_text": [None, "", "é"][count],
        "steps": [step] * count,
    }


class Everything(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        return tfds.core.DatasetInfo(builder=self, features=F.FeaturesDict(FEATURES))

    def _split_generators(self, _):
        return {"train": self._generate_examples(range(23)), "x-y": self._generate_examples([30])}

    def _generate_examples(self, numbers):
        return ((n, example(n)) for n in numbers)


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    return written(Everything, tmp_path_factory.mktemp("tfds"), 1)


def theirs(builder, **options):
    def converted(value):
        if isinstance(value, tf.data.Dataset):
            return [tf.nest.map_structure(converted, step) for step in value]
        return value.to_list() if isinstance(value, tf.RaggedTensor) else value.numpy()

    in_order = tfds.ReadConfig(interleave_cycle_length=1)
    return converted(builder.as_dataset("train", read_config=in_order, **options))


def ours(builder, **options):
    return TFDSDataset(builder.data_dir, shuffle=False, as_supervised=False, **options)


@pytest.fixture(scope="module")
def expected(builder):
    return theirs(builder)


def test_every_kind_of_feature(builder, expected, backend):
    dataset = ours(builder, backend=backend)
    for _ in "decoded", "cached":
        for example, other in zip(dataset, expected):
            for key, value in other.items():
                assert plain(example[key]) == plain(value), key
                if hasattr(example[key], "numpy"):
                    assert (example[key].numpy().dtype, example[key].shape) == (
                        value.dtype,
                        value.shape,
                    )
    assert len(dataset) == len(expected) == 23


def test_batches_hold_the_same(builder, expected):
    (batch,) = ours(builder, batch_size=23)
    assert plain(batch) == {key: [plain(example[key]) for example in expected] for key in FEATURES}
    assert isinstance(batch["frames"], Ragged) and batch["clip"].shape == (23, 2, 4, 5, 3)


def test_skipping_decoding(builder):
    names = ["grey", "video", "packed", "maybe_text"]
    found = plain(ours(builder, features=names, skip_decoding=True))
    decoders = {name: tfds.decode.SkipDecoding() for name in names}
    assert found == [
        {k: plain(example[k]) for k in names} for example in theirs(builder, decoders=decoders)
    ]


def test_label_names(builder):
    dataset = ours(builder)
    assert dataset.label_names("label") == ["no", "yes"]
    assert dataset.label_names("mask") == ["sky", "sea", "land"]
    assert dataset.label_names("steps/objects/kind") == ["a/b"]
    with pytest.raises(ValueError, match="name one of the labels"):
        dataset.num_classes()


bounds = st.builds(
    "{}{}".format,
    st.integers(-30, 110) | st.integers(-5, 5) | st.sampled_from(["", "2.5", "1_0", "-0.5"]),
    st.sampled_from(["", "%", "shard"]),
)
slices = st.just("") | st.builds("[{}:{}]".format, bounds, bounds) | bounds.map("[{}]".format)
terms = st.builds("{}{}".format, st.sampled_from(["train", "train", "x-y", "all"]), slices)


@given(st.lists(terms, min_size=1, max_size=2).map(" +".join))
def test_split_expressions(tmp_path_factory, split):
    directory = tmp_path_factory.getbasetemp() / "split" / "1.0.0"
    lengths = {"train": [5, 0, 7, 3, 10], "x-y": [2]}
    if not directory.exists():
        shards = {name: [[{"id": 0}] * n for n in sizes] for name, sizes in lengths.items()}
        prepare(directory, {"id": tensor("int64")}, shards)
    template = tfds.core.ShardedFileTemplate(
        directory, dataset_name="toy", filetype_suffix="tfrecord"
    )
    known = tfds.core.SplitDict(
        [
            tfds.core.SplitInfo(k, sizes, 0, template.replace(split=k))
            for k, sizes in lengths.items()
        ]
    )
    try:
        parts = known[split].file_instructions
        expected = [(p.filename, range(p.skip, p.skip + p.take)) for p in parts if p.take]
        spans = tfds.core.splits.AbstractSplit.from_spec(split).to_absolute(known)
        if any(span.to is not None and (span.from_ or 0) > span.to for span in spans):
            expected = []  # We refuse a slice that runs backwards. TFDS may read to a shard's end.
    except (ValueError, TypeError, KeyError, NotImplementedError):
        expected = []
    try:
        found = [part[:2] for part in splits.resolve(info.read_info(directory), split)]
    except ValueError:
        found = []
    assert found == expected
