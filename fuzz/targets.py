"""What is fuzzed. Each target takes any bytes, and may raise only tfbridge's own errors."""

from __future__ import annotations

import collections
import contextlib
import gzip
import io
import itertools
import json
import pickle
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import simplejpeg
from PIL import Image

import tfbridge
from tfbridge.backends.numba import framer as numba_framer
from tfbridge.backends.numba import joining as numba_joining
from tfbridge.backends.numba import parser as numba_parser
from tfbridge.backends.protocols import Column
from tfbridge.backends.python import joining
from tfbridge.backends.python import parser as numpy_parser
from tfbridge.backends.python import reference as python_parser
from tfbridge.backends.selection import Backend
from tfbridge.errors import RowError, TFBridgeError
from tfbridge.example.tensor_proto import usual_header
from tfbridge.features import encoded
from tfbridge.features.fields import ImageCodecs, Leaf, Parsed, check_episodes, leaves_of
from tfbridge.images.augment import augmenter
from tfbridge.images.augment.drawing import code, operations
from tfbridge.images.codecs import png
from tfbridge.images.codecs import png_kernel as numba_png
from tfbridge.images.codecs.decode import as_rgba, decode_as, decode_like_pillow, decode_with
from tfbridge.images.codecs.jpeg_header import read_jpeg
from tfbridge.images.codecs.jpeg_kernels import decoder
from tfbridge.images.imagenet import crops as views
from tfbridge.images.imagenet import kernels as numba_pixels
from tfbridge.images.imagenet.protocols import PixelFormat
from tfbridge.images.imagenet.rendering import render_encoded
from tfbridge.records.format import framing, index, salvage
from tfbridge.records.format.encoding import frame_record
from tfbridge.records.format.payloads import Payloads
from tfbridge.records.format.shard import Shard
from tfbridge.tfds import features, info, old_layout, splits
from tfbridge.tfds.selection import Selection
from tfbridge.tools.windows.pickles import read_pickle

DTYPES = {"i": "int64", "f": "float32", "b": "bytes"}
SPECS = {key: tfbridge.VarLen(dtype) for key, dtype in DTYPES.items()}
EXAMPLE = tfbridge.encode_example({"i": [1, -2, 300], "f": [0.5], "b": [b"ab", b""], "x": 1})
LISTS = tfbridge.encode_sequence_example({"i": 1}, {"i": [[1, 300], None], "b": [[b"a"]]})
ARRAYS = [
    tfbridge.RawArray((-1, 3), "int16"),
    tfbridge.RawArray(12, "bool"),
    tfbridge.SerializedTensor((2, 3), "int16"),
    tfbridge.SerializedTensor((-1, 3), "int16"),
    tfbridge.SerializedTensor((-1, -1), "float32"),
]
CROP = [
    (code.RANDOM_BOX, 0.08, 1, 0.75, 1.33),
    (code.SIZE, 4, 4),
    (code.RESIZE, operations.BICUBIC, code.DOWN_FIRST_IF_CHEAPER),
]
LEVELS = np.tile(np.arange(256, dtype="f4").view("u4"), (1, 3, 1))
AUGMENTER = augmenter.Augmenter(Backend("numba"), [(CROP, operations.Encoding(LEVELS, 4, True))])


def outcome(action: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return action(*arguments)
    except RowError as failure:
        return failure.row, str(failure.error)
    except TFBridgeError as error:
        return str(error)


def frames_of(payload: bytes) -> Payloads:
    buffer = np.frombuffer(bytearray(frame_record(payload)), np.uint8)
    return Payloads(buffer, np.array([framing.HEADER.size]), np.array([len(buffer) - 4]))


def flat(value: Any) -> Any:
    if isinstance(value, Column):  # Only some parsers give the common length.
        assert value.common_length < 0 or (value.lengths == value.common_length).all()
        return flat(value[:-1])
    if isinstance(value, dict):
        return sorted((key, flat(part)) for key, part in value.items())
    if isinstance(value, tuple):
        return list(map(flat, value))
    return value.tobytes() if isinstance(value, np.ndarray) else value


def framing_target(data: bytes, scratch: Path) -> None:
    (path := scratch / "shard").write_bytes(data)
    payloads = outcome(lambda: list(tfbridge.read_records(path)))
    with contextlib.suppress(TFBridgeError):
        shard = Shard.at(str(path))
        stretches, offsets = list(salvage.walk(shard)), outcome(index.scan, shard)
        is_whole = all(problem is None for *_, problem in stretches)
        assert is_whole == isinstance(payloads, list)
        if is_whole:
            assert offsets.tolist() == [0, *(end for _, end, _ in stretches)]
    buffer = np.frombuffer(bytearray(data), np.uint8)
    bounds = np.concatenate([[0], numba_framer.frame_ends(buffer)])
    frames = Payloads(buffer, bounds[:-1] + framing.HEADER.size, bounds[1:] - 4)
    assert outcome(numba_parser.check, frames) == outcome(python_parser.check, frames)


def example_target(data: bytes, _: Path) -> None:
    outcome(tfbridge.decode_sequence_example, data)
    frames = frames_of(data)
    for name, *arguments in (
        ("parse", SPECS, False),
        ("parse", SPECS, True),
        ("parse_lists", DTYPES),
    ):
        with mock.patch.object(numpy_parser, "_MIN_BYTES", 0):
            plain, *fast = (
                flat(outcome(getattr(parser, name), frames, *arguments))
                for parser in (python_parser, numba_parser, numpy_parser)
            )
        assert fast == [plain, plain]


def arrays_target(data: bytes, _: Path) -> None:
    """The bytes as a record, and as the value in one. Quick and plain readings must agree."""
    as_value = tfbridge.encode_sequence_example({"b": data}, {"b": [data, data]})
    for payload, spec, in_steps in itertools.product((data, as_value), ARRAYS, (False, True)):
        leaf, frames = encoded.encoded_leaf("b", spec, in_steps), frames_of(payload)
        quick = flat(outcome(field_of, leaf, frames, numba_parser, numba_joining.join))
        with mock.patch.object(encoded, "_header_for", lambda *_: b""):
            assert quick == flat(outcome(field_of, leaf, frames, python_parser, joining.join))


def field_of(leaf: Leaf, frames: Payloads, parser: Any, join: Any) -> Any:
    columns = parser.parse(frames, leaf.specs, False)
    lists = parser.parse_lists(frames, leaf.lists) if leaf.lists else {}
    parsed = Parsed(
        frames, frames.buffer.data, columns, lists, join, ImageCodecs(decode_with, decode_as)
    )
    values, lengths, _ = leaf.read(parsed)
    return (tuple(values) if values.dtype == object else values), values.shape, lengths


def image_target(data: bytes, _: Path) -> None:
    whole = outcome(decode_with, memoryview(bytearray(data)), 4, "uint8")
    outcome(decode_with, data, 0, "uint16")
    for like, channels in itertools.product(
        ("tensorflow", "pillow"), (0, (1, 3, 4)[len(data) % 3])
    ):
        outcome(decode_as, data, tfbridge.EncodedImage(channels, "uint16", like))
    out, spans = np.empty((1, 16, 24, 3), np.uint8), np.array([[0, len(data)]])
    if numba_png.decode_batch(memoryview(bytearray(data)), spans, out)[0]:
        assert (out[0] == whole[..., :3]).all()
    form = PixelFormat(4, True, "float32", np.zeros(3, "f4"), np.ones(3, "f4"))
    seeds = np.array([[len(data), 0]], np.uint64)

    def views_of(_: slice, sizes: Any) -> Any:
        crops = numba_pixels.sample_crops(sizes, np.empty((0, 4), "f4"), np.zeros(2, "i8"), seeds)
        return views.training_specs(crops, np.array([True]), form.side)

    from_area, from_whole = np.empty((2, 1, 3, 4, 4), "f4")
    with contextlib.suppress(RowError):
        render_encoded(memoryview(bytearray(data)), spans, views_of, form, numba_pixels, from_area)
        if isinstance(whole, np.ndarray):
            view = views_of(slice(None), np.array([whole.shape[:2]]))[0]
            numba_pixels.render(whole, view, form, from_whole[0])
            assert (from_area == from_whole).all()

    whole = outcome(decode_like_pillow, data)
    with contextlib.suppress(RowError):
        draws = AUGMENTER.new_draws(seeds[:, 0])
        encoded = memoryview(bytearray(data))
        AUGMENTER.from_encoded(encoded, spans, draws, [augmenter.Destination(from_area)])
        if isinstance(whole, np.ndarray):
            AUGMENTER.from_pixels({0: whole}, draws, [augmenter.Destination(from_whole)])
            assert (from_area == from_whole).all()


def jpeg_target(data: bytes, _: Path) -> None:
    """Whatever area our decoder takes, libjpeg-turbo takes too, and to the same pixels."""
    stored = np.frombuffer(data, np.uint8)
    size = decoder.read_sizes(stored, np.array([[0, len(data)]]), 1 << 20)[0]
    if not size[0]:
        return
    rng = np.random.default_rng(zlib.crc32(data))
    corner, is_fast = rng.integers(size), bool(rng.integers(2))
    # Without memory it allocates just what it needs, so that bounds checking sees any overrun.
    tables, *others = decoder.memory()
    memory = tables, *(buffer[: len(buffer) * rng.integers(2)] for buffer in others)
    for area in np.r_[0, 0, size], np.r_[corner, rng.integers(corner, size) + 1]:
        if len(words := decoder.decode_area(stored, area, is_fast, memory)):
            mended = read_jpeg(data).data  # Of flaws that simplejpeg alone stops at.
            whole = simplejpeg.decode_jpeg(mended, "RGBA", fastdct=is_fast, strict=False)
            expected = whole[area[0] : area[2], area[1] : area[3]]
            assert np.array_equal(as_rgba(words, *expected.shape[:2]), expected)


def tfds_target(data: bytes, scratch: Path) -> None:
    """A line each for dataset_info.json, features.json and a split, and then an Example."""
    described, declared, split, payload = [*data.split(b"\n", 3), b"", b"", b""][:4]
    (scratch / info.INFO_FILE).write_bytes(described)
    (scratch / features.FEATURES_FILE).write_bytes(declared)
    with contextlib.suppress(TFBridgeError, RowError):
        found, sample = info.read_info(scratch), {"i": [np.ones(1, int)], "b": [[b""]]}
        outcome(splits.resolve, found, split.decode(errors="replace"))
        outcome(old_layout.infer_features, found, sample, png.is_16_bit)
        selection = Selection(
            features.read_features(found), None, len(split) % 7 == 6, lambda: sample
        )
        outcome(selection.supervised, found.supervised_keys or ())
        tree, frames = selection.everything(), frames_of(payload)
        fields = {}
        for leaf in leaves_of(tree):
            columns = numba_parser.parse(frames, leaf.specs, False)
            codecs = ImageCodecs(decode_with, decode_as, numba_png.decode_batch)
            parsed = Parsed(frames, frames.buffer.data, columns, {}, codecs=codecs)
            fields[leaf] = leaf.read(parsed)
        check_episodes(tree, fields)


def pickle_target(data: bytes, scratch: Path) -> None:
    (path := scratch / "pickle").write_bytes(data)
    with contextlib.suppress(TFBridgeError):
        assert all(isinstance(array, np.ndarray) for array in read_pickle(str(path)))


def array_seeds() -> list[bytes]:
    shapes = [("int16", (2, 3), 12), ("int16", (0, 3), 0), ("float32", (1, 2), 8)]
    tensors = [usual_header(dtype, shape) + bytes(range(size)) for dtype, shape, size in shapes]
    listed = [tensors[0][:-14] + b"\x3a\3\1\xff\1", tensors[2][:-10] + b"\x2d\0\0\x80?"]
    pieces = [b"a", b"", b"bcdefghijkl"]
    return [*tensors, *listed, tfbridge.encode_sequence_example({"b": pieces}, {"b": [pieces]})]


def image_seeds() -> list[bytes]:
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8))
    seeds = []
    for mode, format, options in [
        ("RGB", "JPEG", {"restart_marker_blocks": 1}),
        ("RGB", "JPEG", {"progressive": True}),
        ("L", "JPEG", {}),
        ("CMYK", "JPEG", {}),
        ("RGB", "PNG", {}),
        ("I;16", "PNG", {}),
    ]:
        (image.convert("L") if mode == "I;16" else image).convert(mode).save(
            file := io.BytesIO(), format, **options
        )
        seeds.append(file.getvalue())
    large = Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 110, 3), np.uint8))
    for options in {"subsampling": 0, "optimize": True}, {}, {"restart_marker_blocks": 1}:
        large.save(file := io.BytesIO(), "JPEG", quality=90, **options)
        seeds += [file.getvalue() + bytes(extra) for extra in range(4)]  # Each has its own crop.
    return seeds


def jpeg_seeds() -> list[bytes]:
    rng, seeds = np.random.default_rng(0), []
    kinds = itertools.product((0, 1, 2, None), (5, 60, 100), (0, 1, 3), (False, True))
    for subsampling, quality, interval, is_fitted in kinds:
        coarse = Image.fromarray(rng.integers(0, 256, (*rng.integers(2, 20, 2), 3), np.uint8))
        image = coarse.resize(tuple(rng.integers(5, 50, 2).tolist()))
        options = {"quality": quality, "restart_marker_blocks": interval, "optimize": is_fitted}
        image.convert("L" if subsampling is None else "RGB").save(
            file := io.BytesIO(), "JPEG", subsampling=subsampling or 0, **options
        )
        seeds.append(file.getvalue())
    pixels = rng.integers(0, 256, (35, 21, 3), np.uint8)
    return [*seeds, simplejpeg.encode_jpeg(pixels, colorsubsampling="440")]


def tfds_seeds() -> list[bytes]:
    def node(kind: str, key: str, **content: Any) -> dict[str, Any]:
        return {"pythonClassName": f"tensorflow_datasets.core.features.{kind}", key: content}

    def tensor(dtype: str, *sizes: int, **more: Any) -> dict[str, Any]:
        return node("Tensor", "tensor", dtype=dtype, shape={"dimensions": sizes}, **more)

    def sequence(feature: Any, kind: str = "Sequence") -> dict[str, Any]:
        return node(kind, "sequence", feature=feature, length=-1)

    keys = {
        "tuple": {"items": [{"featureKey": "x"}, {"dict": {"dict": {"a": {"featureKey": "x"}}}}]}
    }
    schema = {"feature": [{"name": "i", "shape": {"dim": [{"size": "1"}]}}]}
    split = {"name": "train", "shardLengths": ["2", 3], "filepathTemplate": "{SPLIT}{SHARD_INDEX}"}
    described = {"name": "t", "splits": [split], "supervisedKeys": keys, "schema": schema}
    image = {"type": "tensorflow_datasets.core.features.Image", "content": {"shape": [16, 24, 3]}}
    nested = {"x/ragged_flat_values": [1, 2, 3, 4], "x/ragged_row_lengths_0": [2, 0]}
    cases = [
        (tensor("int8", 2, -1), {"x": [1, 2]}),
        (tensor("float16", 2, optional=True), {}),
        (tensor("string", 1, 2), {"x": [b"a", b"b"]}),
        (
            tensor("bool", -1, -1, encoding="zlib"),
            {"x/value": zlib.compress(b"\1"), "x/shape": [1, 1]},
        ),
        (sequence(tensor("int16", -1, encoding="bytes")), {"x": [bytes(2), bytes(4)]}),
        (sequence(sequence(tensor("int32", 2)), "Dataset"), nested),
        (sequence(image), {"x": image_seeds()[4]}),
        (node("Video", "video", dtype="uint8", shape=[-1, -1, -1, 3]), {"x": image_seeds()[4]}),
    ]
    lines = ((described, node("FeaturesDict", "featuresDict", features={"x": x})) for x, _ in cases)
    return [
        "\n".join([*map(json.dumps, documents), "train[1:80%]+all", ""]).encode()
        + tfbridge.encode_example(record)
        for documents, (_, record) in zip(lines, cases)
    ]


def pickle_seeds() -> list[bytes]:
    values = [[1, 300, 2**40], np.arange(4, dtype=">u2").reshape(2, 2), [np.int32(1), (2, [3])]]
    return [pickle.dumps(value, protocol) for value in values for protocol in (0, 2, 5)]


def framing_seeds() -> list[bytes]:
    plain = b"".join(map(frame_record, [EXAMPLE, b"", frame_record(b"nested")]))
    return [plain, gzip.compress(plain) * 2, zlib.compress(plain), gzip.compress(plain, 0)]


Target = collections.namedtuple("Target", "run seeds")
TARGETS = {
    "framing": Target(framing_target, framing_seeds),
    "example": Target(example_target, lambda: [EXAMPLE, LISTS, EXAMPLE + LISTS]),
    "arrays": Target(arrays_target, array_seeds),
    "image": Target(image_target, image_seeds),
    "jpeg": Target(jpeg_target, jpeg_seeds),
    "tfds": Target(tfds_target, tfds_seeds),
    "pickle": Target(pickle_target, pickle_seeds),
}
