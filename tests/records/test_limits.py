import zlib

import pytest
from prepared import prepare, tensor
from support import drained, encoded, numbered, picture, shards, write
from torch.utils.data import DataLoader

import tfbridge
from tfbridge import CorruptRecordError, FeatureList, VarLen, decode_image, read_records


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_record_bytes(tmp_path, limits, compression, cli):
    path = write(tmp_path / "f", [b"a", bytes(101)], compression)
    limits(record_bytes=100)
    for read in (
        read_records,
        lambda p: shards(p, "raw"),
        lambda p: shards(p, "raw", shuffle="stream"),
    ):
        with pytest.raises(CorruptRecordError, match=r"record 1 .*at most 100.*record_bytes=N"):
            list(read(path))
    assert list(shards(path, "raw", on_error="skip", remainder="uneven")) == [b"a"]
    cli("verify", path, code=1)
    cli("verify", path, "--limit", "record_bytes=101")


@pytest.mark.parametrize("values", [[300] * 11, [0.5] * 11, [b""] * 11])
def test_feature_values(tmp_path, limits, values, backend):
    dtype = {int: "int64", float: "float32", bytes: "bytes"}[type(values[0])]
    example = write(tmp_path / "f", [{"x": values[:10]}, {"x": values}])
    steps = tfbridge.encode_sequence_example({}, {"x": [values[:5], values[5:]]})
    limits(feature_values=10)
    for path, spec in (
        (example, VarLen(dtype)),
        (write(tmp_path / "s", [b"", steps]), FeatureList(dtype)),
    ):
        with pytest.raises(CorruptRecordError, match=r"record 1 .*feature 'x'.*feature_values"):
            list(shards(path, {"x": spec}, backend=backend))
        with pytest.raises(CorruptRecordError, match="feature_values"):
            list(map(tfbridge.decode_sequence_example, read_records(path)))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "BMP", "WEBP"])
def test_image_pixels(limits, format):
    data = encoded(picture(10, 11), format)
    limits(image_pixels=110)
    assert decode_image(data).shape == (10, 11, 3)
    limits(image_pixels=109)
    with pytest.raises(CorruptRecordError, match="at most 109, found 10 x 11"):
        decode_image(data)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_decompressed_bytes(tmp_path, limits, on_error):
    path = write(tmp_path / "f", [bytes(1000)] * 1000, "gzip")
    limits(decompressed_bytes=100_000)
    with pytest.raises(CorruptRecordError, match=r"f: .*decompressed_bytes=N"):
        shards(path, "raw", on_error=on_error)


def test_a_compressed_tensor(tmp_path, limits):
    declared = {"x": tensor("uint8", -1, encoding="zlib")}
    directory = prepare(
        tmp_path / "1.0.0", declared, {"train": [[{"x": zlib.compress(bytes(999))}]]}
    )
    limits(record_bytes=500)
    with pytest.raises(CorruptRecordError, match="more in a compressed tensor"):
        list(tfbridge.TFDSDataset(directory, as_supervised=False))


def test_limits_reach_spawned_workers(tmp_path, limits):
    dataset = shards(numbered(tmp_path, 2))
    limits(record_bytes=3)
    with pytest.raises(CorruptRecordError, match="at most 3,"):
        drained(DataLoader(dataset, num_workers=1, multiprocessing_context="spawn"))


def test_bad_limits(limits):
    for bad in {"pixels": 1}, {"record_bytes": 0}, {"record_bytes": "1G"}:
        with pytest.raises(ValueError, match=next(iter(bad))):
            limits(**bad)
