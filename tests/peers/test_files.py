"""Files and feature rules, against live TensorFlow and the `tfrecord` package."""

import itertools
import json

import numpy as np
import pytest
import tensorflow as tf
from support import fork_code, shards, write

from tfbridge import FeatureError, FixedLen, VarLen, encode_example, read_records

PAYLOADS = [b"", b"abc", np.random.default_rng(0).bytes(300_000), b"\0"]
RECORDS = [
    {"label": [n, -(2**40)], "score": [n / 4, 1.5], "name": f"record {n}"} for n in range(20)
]
TF_DTYPES = {"int64": tf.int64, "float32": tf.float32, "bytes": tf.string}


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_files_go_both_ways_with_tensorflow(tmp_path, compression):
    ours, theirs = write(tmp_path / "ours", PAYLOADS, compression), tmp_path / "theirs"
    assert list(tf.data.TFRecordDataset(str(ours), compression).as_numpy_iterator()) == PAYLOADS
    with tf.io.TFRecordWriter(str(theirs), compression) as writer:
        for payload in PAYLOADS:
            writer.write(payload)
    assert list(read_records(theirs)) == list(shards(theirs, "raw")) == PAYLOADS
    assert compression or ours.read_bytes() == theirs.read_bytes()


def test_files_go_both_ways_with_tfrecord(tmp_path):
    # In a process of its own, because its protobuf classes clash with TensorFlow's.
    code = """
        import json, sys, tfrecord
        kinds = {"label": "int", "score": "float", "name": "byte"}
        writer = tfrecord.TFRecordWriter(sys.argv[1])
        for path, compression in (sys.argv[2], None), (sys.argv[3], "gzip"):
            for record in tfrecord.tfrecord_loader(path, None, kinds, compression_type=compression):
                writer.write({key: (record[key], kinds[key]) for key in kinds})
                print(json.dumps({
                    key: value.decode() if key == "name" else value.tolist()
                    for key, value in record.items()
                }))
        writer.close()
    """
    ours = write(tmp_path / "plain", RECORDS), write(tmp_path / "packed", RECORDS, "gzip")
    lines = fork_code(code, tmp_path / "theirs", *ours).stdout.splitlines()
    assert list(map(json.loads, lines)) == RECORDS * 2
    for backend in "python", "numba":
        assert [
            {
                "label": e["label"].tolist(),
                "score": e["score"].tolist(),
                "name": e["name"][0].decode(),
            }
            for e in shards(tmp_path / "theirs", None, backend=backend)
        ] == RECORDS * 2


def array(dtype, size):
    if dtype == "bytes":
        return np.array([b"v%d\0" % number for number in range(size)], object)
    return np.arange(1, size + 1).astype(dtype)


@pytest.mark.parametrize("dtype", TF_DTYPES)
def test_missing_empty_and_unset_features_follow_tensorflow(tmp_path, backend, dtype):
    lists = [array(kind, size) for kind in TF_DTYPES for size in (0, 1, 2, 4)]
    stored = [encode_example(e) for e in [{}, {"k": None}, *({"k": values} for values in lists)]]
    stored += [encode_example({"k": array(dtype, 1)}) + later for later in stored[1:]]
    specs = [(VarLen(dtype), tf.io.RaggedFeature(TF_DTYPES[dtype]))]
    for shape, has_default in itertools.product([(), (2,), (2, 2)], [False, True]):
        default = array(dtype, int(np.prod(shape)))[::-1].tolist() if has_default else None
        specs.append(
            (
                FixedLen(shape, dtype, default),
                tf.io.FixedLenFeature(shape, TF_DTYPES[dtype], default),
            )
        )

    refusals = 0
    for number, payload in enumerate(stored):
        path = write(tmp_path / str(number), [payload])
        for ours, theirs in specs:
            dataset = shards(path, {"k": ours}, batch_size=1, backend=backend)
            try:
                expected = tf.io.parse_example([payload], {"k": theirs})["k"][0].numpy()
            except tf.errors.InvalidArgumentError:
                refusals += 1
                with pytest.raises(FeatureError, match=r"record 0 at byte offset 0: feature 'k'"):
                    list(dataset)
                continue
            (batch,) = dataset
            found = batch["k"][0] if dtype == "bytes" else batch["k"][0].tolist()
            assert found == (expected if isinstance(expected, bytes) else expected.tolist())
    assert 0 < refusals < len(stored) * len(specs)
