"""RawArray, SerializedTensor and EncodedImage against live TensorFlow."""

import struct
import zlib
from itertools import product

import numpy as np
import pytest
import tensorflow as tf
import torch
from support import encoded, picture, serialized, write
from tensorflow.core.framework import types_pb2

from tfbridge import (
    EncodedImage,
    FeatureError,
    RawArray,
    SerializedTensor,
    TFRecordShards,
    decode_image,
)
from tfbridge.example import tensor_proto
from tfbridge.example.encoded import ARRAY_DTYPES

# TensorFlow has no kernel that serializes the others, or that decodes them.
DTYPES = [name for name in ARRAY_DTYPES if not name.startswith(("float8", "complex32"))]
SHAPES = [(), (1,), (3, 200), (0, 2), (130, 2)]


def random_bytes(dtype, shape):
    size = int(np.prod(shape)) * tf.as_dtype(dtype).size
    return np.random.default_rng(size).integers(0, 2 if dtype == "bool" else 256, size, "u1")


def decode_raw(data, dtype):
    """`tf.io.decode_raw`, which leaves the two widest unsigned types to a bitcast."""
    if dtype in ("uint32", "uint64"):
        return tf.bitcast(tf.io.decode_raw(data, dtype[1:]), dtype)
    return tf.io.decode_raw(data, dtype)


def assert_same(ours, theirs):
    assert (str(ours.dtype), ours.shape) == (f"torch.{theirs.dtype.name}", tuple(theirs.shape))
    bits = ours.contiguous().reshape(-1).view(torch.uint8) if ours.numel() else torch.zeros(0)
    assert bits.numpy().tobytes() == np.asarray(theirs.numpy()).tobytes()


def rows(path, spec, values, backend):
    write(path, [{"x": value} for value in values])
    (batch,) = TFRecordShards(path, {"x": spec}, batch_size=len(values), backend=backend)
    assert len(batch["x"]) == len(values)
    return batch["x"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(tmp_path, dtype, backend):
    for shapes in [[shape] * 2 for shape in SHAPES[:3]] + [SHAPES[3:]]:
        shape = shapes[0] if shapes[0] == shapes[1] else (-1, 2)
        raw = [
            random_bytes(dtype, actual_shape).tobytes()[:: 1 - 2 * n]
            for n, actual_shape in enumerate(shapes)
        ]
        tensors = [
            tf.reshape(decode_raw(data, dtype), actual_shape)
            for data, actual_shape in zip(raw, shapes)
        ]
        pieces = [[data[:1], b"", data[1:]] for data in raw]
        for values in raw, pieces:
            for row, theirs in zip(
                rows(tmp_path / "f", RawArray(shape, dtype), values, backend), tensors
            ):
                assert_same(row, theirs)
        values = [tf.io.serialize_tensor(tensor).numpy() for tensor in tensors]
        spec = SerializedTensor(shape, dtype)
        for row, value in zip(rows(tmp_path / "f", spec, values, backend), values):
            assert_same(row, tf.io.parse_tensor(value, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_tensors_whose_values_are_listed(tmp_path, dtype):
    numbers = np.array([-3, 0, 100]).astype(tf.as_dtype(dtype).as_numpy_dtype)
    field = next(
        descriptor.name
        for descriptor, _ in tf.make_tensor_proto(numbers[0]).ListFields()
        if descriptor.name.endswith("_val")
    )
    values = []
    for count in 0, 1, 2, 3:
        proto = tf.make_tensor_proto(numbers)
        proto.ClearField("tensor_content"), proto.ClearField(field)
        for number in numbers[:count]:
            getattr(proto, field).extend(getattr(tf.make_tensor_proto(number), field))
        values.append(proto.SerializeToString())
    values.append(tf.io.serialize_tensor(numbers).numpy())
    for row, value in zip(rows(tmp_path / "f", SerializedTensor(3, dtype), values, "auto"), values):
        assert_same(row, tf.io.parse_tensor(value, dtype))


def test_the_numbers_of_the_dtypes():
    for name, entry in tensor_proto._TYPES.items():
        theirs = {"float32": "float", "float64": "double", "float16": "half"}.get(name, name)
        assert entry.code == types_pb2.DataType.Value(f"DT_{theirs.upper()}")


@pytest.mark.parametrize("shape", [(), (5,), (0, 3), (128, 2), (16384, 1), (2, 3, 300)])
def test_tensorflows_header_is_the_usual_one(shape):
    tensor = tf.ones(shape, tf.int16)
    header = tensor_proto.usual_header("int16", shape)
    assert header + np.asarray(tensor).tobytes() == tf.io.serialize_tensor(tensor).numpy()
    assert serialized(np.asarray(tensor)) == tf.io.serialize_tensor(tensor).numpy()


def test_a_tensor_of_strings(tmp_path):
    value = tf.io.serialize_tensor(["a", "b"]).numpy()
    with pytest.raises(
        FeatureError, match=r"found string of the shape \(2,\). Read it as FixedLen"
    ):
        rows(tmp_path / "f", SerializedTensor(2, "uint8"), [value], "auto")


def deep_png(channels, is_transparent):
    samples = np.random.default_rng(channels).integers(0, 65536, (9, 7, channels)).astype(">u2")
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", 7, 9, 16, [0, 4, 2, 6][channels - 1], 0, 0, 0),
        **({b"tRNS": samples[2, 3].tobytes()} if is_transparent else {}),
        b"IDAT": zlib.compress(b"".join(b"\0" + row.tobytes() for row in samples)),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        for kind, body in chunks.items()
    )


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_images_in_other_dtypes(tmp_path, dtype, backend):
    image = picture(20, 30)
    pngs = [encoded(image.convert(mode), "PNG") for mode in ("RGB", "L", "P", "RGBA")]
    pngs += [deep_png(n, is_clear and n % 2) for n, is_clear in product((1, 2, 3, 4), (0, 1))]
    others = [encoded(image, format) for format in ("JPEG", "GIF", "BMP")]
    for channels in 0, 1, 3, 4:
        files = pngs + others * (channels in (0, 3))
        batch = rows(tmp_path / "f", EncodedImage(channels, dtype), files, backend)
        for decoded, data in zip(batch, files):
            theirs = tf.io.decode_image(data, channels, dtype, expand_animations=False)
            assert_same(decoded, theirs)
            assert_same(torch.from_numpy(decode_image(data, channels, dtype=dtype)), theirs)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_like_pillow_keeps_all_16_bits_of_colour_too(channels):
    data = deep_png(channels, False)
    ours = decode_image(data, 0, dtype="uint16", like="pillow")
    np.testing.assert_array_equal(ours, tf.io.decode_png(data, 0, tf.uint16))
