"""Every way of reading refuses damaged and foreign files, and names them."""

import gzip
import os
import re
import zlib

import pytest
from support import encoded, frame_header, picture, shards, write

from tfbridge import CorruptRecordError, read_records

PAYLOADS = [b"first record", b"", b"the third, a little longer"]
STARTS = [0, 28, 44]
SIZE = 86


@pytest.fixture(params=["read_records", "python", "numba"])
def read(request):
    if request.param == "read_records":
        return lambda path: list(read_records(path))
    return lambda path: list(shards(path, "raw", backend=request.param))


def flipped(data, bit):
    changed = bytearray(data)
    changed[bit // 8] ^= 1 << bit % 8
    return changed


def place_of(path, byte):
    record = max(number for number, start in enumerate(STARTS) if start <= byte)
    return re.escape(f"{path}: record {record} at byte offset {STARTS[record]}:")


@pytest.mark.slow
def test_any_flipped_bit(tmp_path, read):
    path = write(tmp_path / "f", PAYLOADS)
    whole = path.read_bytes()
    assert len(whole) == SIZE
    for bit in range(8 * SIZE):
        path.write_bytes(flipped(whole, bit))
        with pytest.raises(CorruptRecordError, match=place_of(path, bit // 8)):
            read(path)


@pytest.mark.slow
def test_any_bit_that_flips_after_indexing(tmp_path, backend):
    path = write(tmp_path / "f", PAYLOADS)
    whole, status = path.read_bytes(), path.stat()
    dataset = shards(path, "raw", backend=backend)
    for bit in range(8 * SIZE):
        path.write_bytes(flipped(whole, bit))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        with pytest.raises(CorruptRecordError, match=place_of(path, bit // 8)):
            list(dataset)


def test_a_cut_at_any_byte_inside_a_record(tmp_path, read):
    path = write(tmp_path / "f", PAYLOADS)
    whole = path.read_bytes()
    for size in range(1, SIZE):
        path.write_bytes(whole[:size])
        if size in STARTS:
            assert read(path) == PAYLOADS[: STARTS.index(size)]
        else:
            with pytest.raises(CorruptRecordError, match=place_of(path, size) + ".*truncated"):
                read(path)


@pytest.mark.parametrize("compression", ["gzip", "zlib"])
def test_a_compressed_file_cut_anywhere_even_in_its_trailer(tmp_path, read, compression):
    path = write(tmp_path / "f", PAYLOADS, compression)
    whole = path.read_bytes()
    for size in range(1, len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(CorruptRecordError, match=re.escape(str(path)) + ".*truncated"):
            read(path)


@pytest.mark.slow
@pytest.mark.parametrize("compression", ["gzip", "zlib"])
def test_a_flipped_bit_in_a_compressed_file_never_changes_the_data(tmp_path, read, compression):
    path = write(tmp_path / "f", PAYLOADS, compression)
    whole, unnoticed = path.read_bytes(), 0
    for bit in range(8 * len(whole)):
        path.write_bytes(flipped(whole, bit))
        try:
            assert read(path) == PAYLOADS
            unnoticed += 1
        except CorruptRecordError as error:
            assert str(path) in str(error)
    assert unnoticed < 64  # gzip's time and system fields, and deflate's padding, carry no data.


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zlib.compress])
def test_a_header_that_claims_a_terabyte(tmp_path, read, pack):
    (tmp_path / "huge").write_bytes(pack(frame_header(2**40) + b"little"))
    with pytest.raises(CorruptRecordError, match=r"huge: record 0 .*109951162777?"):
        read(tmp_path / "huge")


def test_bytes_after_the_last_gzip_member(tmp_path, read):
    path = write(tmp_path / "f", PAYLOADS, "gzip")
    path.write_bytes(path.read_bytes() + b"x")
    with pytest.raises(CorruptRecordError, match="gzip stream is damaged"):
        read(path)


FOREIGN = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n",
    "ArrayRecord": bytes.fromhex("83af70d10d884a3f") + bytes(56),
    "HTML": b"\n<!DOCTYPE html><html><body>Quota exceeded</body></html>",
    "text": b"x^2,y\n1,2\n3,4\n",  # It starts like zlib.
    "JPEG": encoded(picture(8, 8)),
    "Parquet": b"PAR1" + bytes(40),
}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("kind", FOREIGN)
def test_a_foreign_file_is_called_what_it_is(tmp_path, read, kind, pack):
    (tmp_path / "train.tfrecord").write_bytes(pack(FOREIGN[kind]))
    with pytest.raises(CorruptRecordError, match=rf"train\.tfrecord: .*{kind}"):
        read(tmp_path / "train.tfrecord")


def test_records_before_the_damage_are_delivered(tmp_path):
    path = write(tmp_path / "f", PAYLOADS)
    path.write_bytes(path.read_bytes()[:-1])
    records = read_records(path)
    assert [next(records), next(records)] == PAYLOADS[:2]
    with pytest.raises(CorruptRecordError):
        next(records)
