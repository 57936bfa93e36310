"""Specs of tf.io, and descriptions of the tfrecord package, give what those libraries give."""

import ast

import pytest
import tensorflow as tf
from support import fork_code, plain, write
from torch.utils.data import DataLoader

from tfbridge import FeatureError, TFRecordShards, encode_example, encode_sequence_example

io, Ragged = tf.io, tf.io.RaggedFeature
EXAMPLES = [
    {"n": 1, "v": [1, 2, 3, 4], "s": [b"a", b"b"], "lengths": [1, 0, 3], "splits": [0, 2, 2, 4]},
    {"f": [0.5, 1.5], "s": [b"c"], "splits": [0], "name": b"x"},
    {"v": [5, 6], "lengths": [2], "splits": [0, 2], "outer": [], "f": [2.5, 3.5]},
]
for record, extra in zip(EXAMPLES, ([0, 2, 2], [], [0])):
    record.update(starts=extra, limits=record["splits"][1:], outer=[len(extra)] if extra else [])
EXAMPLES[0]["rowids"], EXAMPLES[2]["rowids"] = [0, 0, 2, 2], [1, 1]
SPECS = {
    "n": io.FixedLenFeature([], tf.int64, -1),
    "f": io.FixedLenFeature([2, 1], tf.float32, tf.zeros([2, 1])),
    "name": io.FixedLenFeature((), tf.string, "none"),
    "s": io.VarLenFeature(tf.string),
    "v": io.FixedLenSequenceFeature([2], tf.int64, True, -7),
}
PARTITIONS = [
    [],
    [Ragged.RowLengths("lengths")],
    [Ragged.RowSplits("splits")],
    [Ragged.RowStarts("starts")],
    [Ragged.RowLimits("limits")],
    [Ragged.ValueRowIds("rowids")],
    [Ragged.UniformRowLength(2)],
    [Ragged.RowLengths("outer"), Ragged.RowLengths("lengths")],
    [Ragged.UniformRowLength(1), Ragged.RowLengths("lengths")],
]
SEQUENCES = [
    encode_sequence_example(
        {"n": 1}, {"xy": [[1.0, 2.0]] * 3, "ids": [[1], [2, 3]], "w": [[b"a"]]}
    ),
    encode_sequence_example({"n": 2}, {"xy": [[3.0, 4.0]], "ids": [[4]], "w": [[b"b"], [b"c"]]}),
]


def listed(value):
    if isinstance(value, tf.SparseTensor):
        value = tf.RaggedTensor.from_sparse(value)
    return value.to_list() if isinstance(value, tf.RaggedTensor) else plain(value.numpy())


@pytest.fixture(params=["fast", "familiar"])
def batch(request, tmp_path):
    def read(records, features):
        size, is_fast = len(records), request.param == "fast"
        path = write(tmp_path / "f", records)
        dataset = TFRecordShards(path, features, batch_size=size if is_fast else None)
        return plain(next(iter(DataLoader(dataset, None if is_fast else size))))

    return read


@pytest.mark.parametrize(
    "specs",
    [
        SPECS,
        {"s": io.FixedLenSequenceFeature([], tf.string, True, "-")},
        *({"r": Ragged(tf.int64, "v", partitions)} for partitions in PARTITIONS),
    ],
)
def test_specs_of_examples(batch, specs):
    expected = io.parse_example(list(map(encode_example, EXAMPLES)), specs)
    assert batch(EXAMPLES, specs) == tf.nest.map_structure(listed, expected)


def test_specs_of_sequence_examples(batch):
    context = {"n": io.FixedLenFeature([], tf.int64)}
    lists = {
        "xy": io.FixedLenSequenceFeature([2], tf.float32),
        "w": io.FixedLenSequenceFeature([], tf.string),
        "absent": io.FixedLenSequenceFeature([], tf.int64, allow_missing=True),
        "ids": Ragged(tf.int64),
    }
    expected = tf.nest.map_structure(listed, io.parse_sequence_example(SEQUENCES, context, lists))
    assert batch(SEQUENCES, (context, lists)) == list(expected[:2])
    assert (
        batch(SEQUENCES, (None, {"ids": io.VarLenFeature(tf.int64)}))[1]["ids"]
        == expected[1]["ids"]
    )


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (io.SparseFeature("i", "v", tf.int64, 9), "SparseFeature is not supported"),
        (io.FixedLenSequenceFeature([], tf.int64), r"features=\(context_features, sequence"),
        (io.FixedLenFeature([], tf.int32), "dtype='int32'"),
        (Ragged(tf.float32, "n"), "two dtypes"),
    ],
)
def test_specs_that_are_refused(tmp_path, spec, message):
    with pytest.raises(ValueError, match=message):
        TFRecordShards(write(tmp_path / "f", EXAMPLES), {"v": spec, "n": SPECS["n"]})


def test_descriptions_of_the_tfrecord_package(tmp_path):
    records = [{"n": n, "f": [0.5, n], "b": b"x" * n, "two": [b"a", b"b"]} for n in range(1, 4)]
    path, sequences = write(tmp_path / "f", records), write(tmp_path / "s", SEQUENCES)
    cases = [
        (str(path), {"n": "int", "f": "float", "b": "byte", "two": "byte"}, None),
        (str(path), ["f", "b"], None),
        (str(sequences), {"n": "int"}, {"ids": "int", "w": "byte"}),
        (str(sequences), ["n"], ["xy"]),
    ]
    code = """
        import ast, sys
        from support import plain
        from tfrecord.torch.dataset import TFRecordDataset
        cases = ast.literal_eval(sys.argv[1])
        print([plain(TFRecordDataset(p, None, d, sequence_description=s)) for p, d, s in cases])
    """
    found = [plain(TFRecordShards(p, (d, s) if s else d)) for p, d, s in cases]
    assert found == ast.literal_eval(fork_code(code, cases).stdout)


def test_described_features_stack_and_are_required(batch):
    records = [{"n": [1, 2], "b": b"x", "odd": [1]}, {"n": [3, 4], "b": b"", "odd": [1, 2], "c": 1}]
    assert batch(records, {"n": "int", "b": "byte"}) == {"n": [[1, 2], [3, 4]], "b": [b"x", b""]}
    with pytest.raises(FeatureError, match=r"record 0 .*'c'.*absent"):
        batch(records, {"c": "int"})
    with pytest.raises((FeatureError, RuntimeError), match="stack"):
        batch(records, {"odd": "int"})
