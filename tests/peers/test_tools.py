"""What the tools write, against TensorFlow and `tfrecord`."""

import itertools
import pickle

import numpy as np
import pytest
import tensorflow as tf
import tf_pipeline
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    encoded,
    fork_code,
    image_records,
    jpeg_kinds,
    numbered,
    original_windows,
    picture,
    write,
)

import tfbridge


def read(files, compression=None):
    return list(tf.data.TFRecordDataset(files, compression).as_numpy_iterator())


def serialized(window):
    feature = {"input_ids": tf.train.Feature(int64_list=tf.train.Int64List(value=window))}
    return tf.train.Example(features=tf.train.Features(feature=feature)).SerializeToString()


def check_windows(directory, tokens, length, stride, parts=4):
    (directory / "in.pkl").write_bytes(pickle.dumps(tokens))
    arguments = directory / "in.pkl", directory / "out", length, stride, parts
    expected = original_windows(tokens, length, stride)
    if not expected:
        with pytest.raises(tfbridge.TFBridgeError, match=f"holds {len(tokens)} tokens"):
            tfbridge.write_windows(*arguments, overwrite=True)
        return expected
    files = tfbridge.write_windows(*arguments, overwrite=True)["files"]
    assert sorted(read(files)) == sorted(map(serialized, expected))
    return expected


@pytest.mark.parametrize(
    ("count", "stride", "spans"),
    [
        (1000, 128, [*((start, 128) for start in range(0, 769, 128)), (896, 104)]),
        (1000, 200, [(start, 128) for start in range(0, 801, 200)]),
        (64, 128, []),
        (65, 128, [(0, 65)]),
        (129, 128, [(0, 128)]),
        (256, 128, [(0, 128), (128, 128)]),
    ],
)
def test_windows_byte_for_byte(tmp_path, tool_backend, count, stride, spans):
    windows = check_windows(tmp_path, list(range(count)), 128, stride)
    assert [(window[0], len(window)) for window in windows] == spans


EDGES = [sign * 2**bits + step for sign in (1, -1) for bits in range(0, 63, 7) for step in (-1, 0)]


@settings(max_examples=100)
@given(
    st.lists(st.sampled_from([*EDGES, 2**63 - 1, -(2**63)]) | st.integers(0, 60000), max_size=40),
    st.sampled_from([1, 1, 2, 30]),
    st.integers(1, 12) | st.integers(1, 300),
    st.integers(1, 40),
    st.integers(1, 5),
)
def test_any_windows_byte_for_byte(tmp_path, tool_backend, tokens, repeats, length, stride, parts):
    check_windows(tmp_path, tokens * repeats, length, stride, parts)


def test_long_windows_byte_for_byte(tmp_path, tool_backend):
    check_windows(tmp_path, list(range(0, 3_000_000, 97)), 9000, 7000)


def test_the_original_pipeline_reads_converted_images(tmp_path):
    image = picture(260, 300)
    files = {f"{n}.jpg": data for n, data in enumerate(jpeg_kinds(image).values())}
    files.update({f"x.{kind}": encoded(image, kind) for kind in ("png", "gif", "webp", "tiff")})
    (tmp_path / "in" / "cat").mkdir(parents=True)
    for name, data in files.items():
        (tmp_path / "in" / "cat" / name).write_bytes(data)
    (tmp_path / "boxes").write_text("0.jpg,0.1,0.2,0.8,0.9\n")
    report = tfbridge.write_images(
        tmp_path / "in", tmp_path / "out/t", 2, boxes=tmp_path / "boxes", exif="ignore"
    )

    ((_, labels),) = tf_pipeline.create_dataset(report["files"], len(files))
    assert labels.numpy().argmax(1).tolist() == [0] * len(files)
    ((theirs, _),) = tf_pipeline.create_dataset(report["files"], len(files), validation=True)
    ((ours, _),) = tfbridge.create_dataset(tmp_path / "out", len(files), validation=True)
    np.testing.assert_allclose(ours.numpy(), theirs.numpy(), 0, 1e-5)


@pytest.mark.parametrize("compression", [None, "GZIP", "ZLIB"])
def test_tensorflow_reads_rebalanced_split_and_sharded_files(tmp_path, compression):
    source = numbered(tmp_path / "train", 12, compression=compression) / "part-0"
    source = source.rename(source.with_name("train.tfrecords"))
    expected = read([str(source)], compression)
    parts = tfbridge.rebalance(source, tmp_path / "out" / "a", 20, compression=compression)
    assert read(parts["files"], compression) == expected
    assert read(tfbridge.split_records(tmp_path, 2, 3)["files"], compression) == expected
    with tfbridge.ShardedWriter(tmp_path / "b", max_shard_bytes=99, compression=compression) as w:
        for payload in expected:
            w.write(payload)
    assert read(w.paths, compression) == expected


def test_text_indexes_equal_those_of_tfrecord(tmp_path):
    path = numbered(tmp_path / "data", 300) / "part-0"
    code = "import sys, tfrecord.tools.tfrecord2idx as t; t.create_index(*sys.argv[1:])"
    fork_code(code, path, tmp_path / "part-0.tfindex")
    report = tfbridge.build_indexes(path, from_text=tmp_path, to_text=tmp_path / "ours")
    assert report["records"] == 300
    assert (tmp_path / "ours/part-0.idx").read_bytes() == (tmp_path / "part-0.tfindex").read_bytes()


@pytest.mark.usefixtures("jpegtran")
@pytest.mark.parametrize("source", ["drawn", "real"])
def test_tensorflow_decodes_the_same_pixels_after_optimize(tmp_path, request, source):
    images = list(jpeg_kinds(picture(150, 256)).values())
    if source == "real":
        folder = request.getfixturevalue("shared_data") / "imagenet" / "images"
        images = [path.read_bytes() for path in sorted(folder.iterdir())]
    path = write(tmp_path / "in", image_records(images))
    report = tfbridge.optimize_images(path, tmp_path / "out")
    assert report["images"]["rewritten"] >= (0.98 if source == "real" else 0.6) * len(images)
    assert report["bytes_after"] <= 1.03 * report["bytes_before"]
    for before, record in itertools.zip_longest(images, read(report["files"])):
        (after,) = (
            tf.train.Example.FromString(record).features.feature["image/encoded"].bytes_list.value
        )
        for method in "INTEGER_FAST", "INTEGER_ACCURATE":
            assert np.array_equal(
                *(tf.io.decode_jpeg(jpeg, 3, dct_method=method) for jpeg in (before, after))
            )


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_tensorflow_reads_what_convert_writes(tmp_path, tool_backend, compression):
    image, grid = picture(5, 6), np.arange(6, dtype=np.float16).reshape(2, 3)
    rows = [
        {
            "n": -n,
            "x": n / 4,
            "name": "é" * n or None,
            "ids": [300] * n,
            "image": image,
            "grid": grid,
        }
        for n in range(70)
    ]
    rows = [{**row, "tensor": np.ones((1, n % 3), np.int16)} for n, row in enumerate(rows)]
    report = tfbridge.write_records(rows, tmp_path / "x", num_shards=2, compression=compression)
    features = {
        "n": tf.io.FixedLenFeature((), tf.int64),
        "x": tf.io.FixedLenFeature((), tf.float32),
        "name": tf.io.FixedLenFeature((), tf.string, "none"),
        "ids": tf.io.RaggedFeature(tf.int64),
        **dict.fromkeys(["image", "grid", "tensor"], tf.io.FixedLenFeature((), tf.string)),
    }
    payloads = read(report["files"], (compression or "").upper())
    found = tf.io.parse_example(payloads, features)
    assert found["n"].numpy().tolist() == [row["n"] for row in rows]
    assert found["x"].numpy().tolist() == [row["x"] for row in rows]
    assert found["name"].numpy().tolist() == [(row["name"] or "none").encode() for row in rows]
    assert found["ids"].to_list() == [row["ids"] for row in rows]
    assert np.array_equal(tf.io.decode_png(found["image"][69]), image)
    assert np.array_equal(tf.io.decode_raw(found["grid"], tf.float16), [grid.ravel()] * 70)
    assert tf.io.parse_tensor(found["tensor"][2], tf.int16).numpy().tolist() == [[1, 1]]
    assert tf.train.Example.FromString(payloads[1]).features.feature.keys() == rows[1].keys()
