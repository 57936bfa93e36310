"""The specs of encoded values, on data that needs no TensorFlow to write."""

import io
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from support import (
    NUMPY_DTYPES,
    TORCH_ONLY_DTYPES,
    encoded,
    jpeg_kinds,
    picture,
    plain,
    serialized,
    write,
    write_unchecked,
)
from torch.utils.data import DataLoader

import tfbridge
from tfbridge import (
    CorruptRecordError,
    EncodedImage,
    FeatureError,
    FeatureList,
    Images,
    Ragged,
    RawArray,
    SerializedTensor,
    TFRecordShards,
    decode_image,
    encode_sequence_example,
)

MASK = np.array([[0, 1], [2, 255]], np.uint8)
PALETTE = Image.fromarray(MASK)
PALETTE.putpalette(np.random.default_rng(0).integers(0, 256, 768, np.uint8).tobytes())
DEEP = encoded(Image.fromarray(MASK.astype(np.uint16) * 200), "PNG")


def grid(rows, columns=2):
    return np.arange(rows * columns, dtype=np.int16).reshape(rows, columns) - rows


KINDS = {
    "fixed": (RawArray((3, 2), "int16"), lambda n: grid(3) + n, np.ndarray.tobytes),
    "ragged": (RawArray((-1, 2), "int16"), grid, np.ndarray.tobytes),
    "pixels": (
        RawArray(-1, "uint8"),
        lambda n: np.arange(n),
        lambda a: [bytes([v]) for v in a] or b"",
    ),
    "scalar": (SerializedTensor((), "int16"), np.int16, serialized),
    "rows": (SerializedTensor((-1, 2), "int16"), grid, serialized),
    "columns": (SerializedTensor((2, -1), "int16"), lambda n: grid(2, n), serialized),
    "image": (
        EncodedImage(),
        lambda n: np.array(picture(n + 1, 3, n)),
        lambda array: encoded(Image.fromarray(array), "PNG"),
    ),
}
BATCHES = {"fixed": torch.Tensor, "scalar": torch.Tensor, "columns": list, "image": list}


@pytest.mark.parametrize("cache", [None, 1 << 20])
def test_features_and_steps_in_both_forms(tmp_path, backend, cache):
    def stored(n):
        return {key: encode(make(n)) for key, (_, make, encode) in KINDS.items()}

    steps = [{f"{k}s": [stored(s)[k] for s in range(n)] for k in KINDS} for n in range(4)]
    path = write(tmp_path / "f", [encode_sequence_example(stored(n), steps[n]) for n in range(4)])
    features, expected = {}, {}
    for key, (spec, make, _) in KINDS.items():
        features.update({key: spec, f"{key}s": FeatureList(spec)})
        expected[key] = [make(n).tolist() for n in range(4)]
        expected[f"{key}s"] = [expected[key][:n] for n in range(4)]
    options = {"backend": backend, "cache": cache}
    whole = TFRecordShards(path, features, batch_size=4, **options)
    for (batch,) in whole, whole, DataLoader(TFRecordShards(path, features, **options), 4):
        assert plain(batch) == plain(pickle.loads(pickle.dumps(batch))) == expected
        assert all(isinstance(value, BATCHES.get(key, Ragged)) for key, value in batch.items())


@pytest.mark.parametrize(
    "dtype", [name for name in NUMPY_DTYPES + TORCH_ONLY_DTYPES if hasattr(torch, name)]
)
def test_every_dtype_of_torch(tmp_path, dtype):
    data = bytes([1, 0] * 16)
    path = write(tmp_path / "f", [{"x": data}, {"x": data[:16]}])
    features = {"x": RawArray(-1, getattr(torch, dtype))}
    (whole,) = TFRecordShards(path, features, batch_size=2)
    assert whole["x"].values.dtype == getattr(torch, dtype)
    assert bytes(whole["x"].values.view(torch.uint8).tolist()) == data + data[:16]
    dataset = TFRecordShards(path, features)
    array = next(tfbridge.as_numpy(dataset))["x"]
    assert array.dtype.name == dtype or dtype in TORCH_ONLY_DTYPES
    if dtype.startswith("float8") and torch.__version__.startswith("2.1."):
        pytest.skip("torch 2.1 can neither join nor fill tensors of float8")
    (batch,) = DataLoader(pickle.loads(pickle.dumps(list(dataset))), 2)
    assert batch["x"].values.dtype == getattr(torch, dtype)
    assert batch["x"].padded().view(torch.uint8)[:, :16].tolist() == [list(data[:16])] * 2


def test_any_byte_but_zero_is_true(tmp_path):
    (example,) = TFRecordShards(
        write(tmp_path / "f", [{"x": b"\0\2\xff"}]), {"x": RawArray(3, "bool")}
    )
    assert example["x"].view(torch.uint8).tolist() == [0, 1, 1]


def test_kept_by_a_recipe(tmp_path):
    record = {"image": encoded(picture(8, 8)), "mask": encoded(PALETTE, "PNG"), "box": b"\1\2"}
    keep = {"mask": EncodedImage(0, "int64", "pillow"), "box": RawArray(2, "uint8")}
    recipe = Images(torch.nn.Identity(), image_key="image", label_key=None, keep=keep)
    ((_, kept),) = TFRecordShards(
        write(tmp_path / "f", [record] * 2), transform=recipe, batch_size=2
    )
    assert plain(kept) == {"mask": [MASK[..., None].tolist()] * 2, "box": [[1, 2]] * 2}


TENSOR, SIX = serialized(grid(3)), SerializedTensor((3, 2), "int16")
PNG = encoded(PALETTE, "PNG")


@pytest.mark.parametrize(
    ("spec", "sound", "odd", "message"),
    [
        (
            RawArray((2, 3), "int16"),
            bytes(12),
            bytes(13),
            r"12 bytes for int16 .*\(2, 3\), found 13",
        ),
        (RawArray((-1, 3), "int16"), bytes(12), bytes(8), "a multiple of 6 bytes .* found 8"),
        (RawArray(1, "uint8"), b"x", None, "found none: the key is absent"),
        (RawArray(1, "uint8"), b"x", 1, "expected bytes, found int64"),
        (SIX, TENSOR, serialized(grid(3).view("f2")), "int16 tensor .* found float16 of the shape"),
        (SIX, TENSOR, serialized(grid(2, 3)), r"\(3, 2\), found int16 of the shape \(2, 3\)"),
        (SIX, TENSOR, serialized(grid(3)[..., None]), r"found int16 of the shape \(3, 2, 1\)"),
        (SIX, TENSOR, bytes(12), "a serialized tensor, found 12 bytes .* use RawArray"),
        (SIX, TENSOR, TENSOR[:-1], "expected a serialized tensor, found"),
        (SIX, TENSOR, TENSOR[:-13] + b"\2ab", "expected 12 bytes in a serialized .* found 2"),
        (SIX, TENSOR, [TENSOR] * 2, "one serialized tensor, found 2 values"),
        (EncodedImage(), PNG, None, "expected one image, found none"),
        (EncodedImage(0, like="pillow"), PNG, DEEP, 'fit uint8.* to 51000. Pass dtype="uint16"'),
    ],
)
@pytest.mark.parametrize("in_steps", [False, True])
def test_misfits_are_errors_with_their_place(tmp_path, spec, sound, odd, message, in_steps):
    records = [{"x": value} for value in (sound, sound, odd, sound)]
    if in_steps:
        records = [encode_sequence_example({}, {"x": [sound, record["x"]]}) for record in records]
    features = {"x": FeatureList(spec) if in_steps else spec}
    dataset = TFRecordShards(
        write_unchecked(tmp_path / "f", records), features, batch_size=4, on_error="skip"
    )
    with pytest.raises(
        FeatureError, match=rf"f: record 2 at byte offset \d+: feature 'x': .*{message}"
    ):
        list(dataset)


def test_absent_rows_and_lists(tmp_path):
    path, spec = write(tmp_path / "f", [{"y": 1}]), RawArray((-1, 2), "int8")
    assert next(iter(TFRecordShards(path, {"x": spec})))["x"].shape == (0, 2)
    assert plain(TFRecordShards(path, {"x": FeatureList(spec, allow_missing=True)})) == [{"x": []}]
    with pytest.raises(FeatureError, match="expected a feature list, found none"):
        list(TFRecordShards(path, {"x": FeatureList(spec)}))


def test_a_damaged_image_is_damage(tmp_path):
    path = write(tmp_path / "f", [{"x": PNG}, {"x": encoded(picture(40, 40))[:-200]}])
    for like in "tensorflow", "pillow":
        with pytest.raises(CorruptRecordError, match=r"record 1 .*feature 'x'"):
            list(TFRecordShards(path, {"x": EncodedImage(like=like)}))
        skipping = TFRecordShards(path, {"x": EncodedImage(like=like)}, on_error="skip")
        assert [batch["x"].shape for batch in skipping] == [(2, 2, 3)] * 2


def test_a_tensor_that_would_fill_memory_is_refused(tmp_path, limits):
    limits(feature_values=1000)
    path = write(tmp_path / "f", [{"x": serialized(np.zeros(1001, "u1"))[:-1004]}])
    with pytest.raises(
        CorruptRecordError, match=r"at most 1000, found a tensor of the shape \(1001"
    ):
        list(TFRecordShards(path, {"x": SerializedTensor(-1, "uint8")}))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RawArray((2, -1), "uint8"), "only the first size"),
        (lambda: RawArray((0,), "uint8"), "must be at least 1"),
        (lambda: RawArray((2,), "bytes"), "dtype='bytes' is not supported"),
        (lambda: SerializedTensor((2.5,), "int8"), "must be an integer"),
        (lambda: EncodedImage(2), "channels=2"),
        (lambda: EncodedImage(like="opencv"), "like='opencv'"),
        (lambda: EncodedImage(dtype="int64"), 'pass like="pillow"'),
        (lambda: FeatureList(EncodedImage(), (2,)), "leave shape"),
    ],
)
def test_bad_specs(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_masks_keep_their_values():
    assert decode_image(PNG, 0, like="pillow")[..., 0].tolist() == MASK.tolist()
    for channels, dtype in (0, "uint16"), (1, np.int64), (0, "float32"):
        deep = decode_image(DEEP, channels, dtype=dtype, like="pillow")
        assert (deep.dtype, deep[..., 0].tolist()) == (dtype, [[0, 200], [400, 51000]])
    for dtype in "uint8", "bool":
        binary = decode_image(
            encoded(Image.fromarray(MASK > 1), "PNG"), 0, dtype=dtype, like="pillow"
        )
        assert binary.view(np.uint8).ravel().tolist() == [0, 0, 1, 1]


IMAGE = picture(21, 30)
FILES = {
    **jpeg_kinds(IMAGE),
    **{mode: encoded(IMAGE.convert(mode), "PNG") for mode in ("RGB", "RGBA", "L", "LA", "P")},
    **{format: encoded(IMAGE, format) for format in ("GIF", "BMP", "WEBP", "TIFF")},
    "transparent": encoded(IMAGE.quantize(8), "PNG", transparency=3),
}


@pytest.mark.parametrize("name", FILES)
def test_like_pillow_gives_pillows_values(name):
    for channels, mode in {0: None, 1: "L", 3: "RGB", 4: "RGBA"}.items():
        image = Image.open(io.BytesIO(FILES[name]))
        ours = decode_image(FILES[name], channels, like="pillow")
        np.testing.assert_array_equal(ours, np.atleast_3d(image.convert(mode) if mode else image))
        assert ours.flags.writeable and ours.flags.c_contiguous
