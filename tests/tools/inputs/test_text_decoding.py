import errno
import io
import random
import subprocess

import pytest
from corpora import COMPRESSORS, zstd

from tfbridge import TFBridgeError
from tfbridge.tools.inputs import decoding

TEXT = "café\nthé\n"
compressors = pytest.mark.parametrize("compress", COMPRESSORS.values(), ids=COMPRESSORS)


@pytest.fixture
def read(tmp_path):
    def run(data, encoding=None, name="a"):
        (tmp_path / name).write_bytes(data)
        return "".join(decoding.decoded_chunks(str(tmp_path / name), encoding))

    return run


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_unicode_is_recognised_and_a_mark_is_never_data(read, encoding, mark):
    data = (mark + TEXT).encode(encoding)
    assert read(data) == read(data, encoding) == TEXT


@pytest.mark.parametrize("text", ["ÿþ ok\n", "þÿ ok\n", "ï»¿é\n"])
def test_an_explicit_encoding_wins_over_a_mark(read, text):
    assert read(text.encode("cp1252"), "cp1252") == text


@pytest.mark.parametrize("text", ["一二\n三\n", "“ok”\n"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_that_cannot_be_recognised_is_not_misread(read, text, encoding):
    with pytest.raises(TFBridgeError, match="--encoding"):
        read(text.encode(encoding))
    assert read(text.encode(encoding), encoding) == text


@pytest.mark.parametrize(
    ("data", "encoding", "message"),
    [
        (b"ok\r" * 99 + b"caf\xe9\r", None, "line 100: expected utf-8 text, found the byte 0xe9"),
        ("é\n".encode() * 99 + b"caf\xe9\n", None, "line 100: expected utf-8 text"),
        (b"ok\r\n" * 99 + b"a\0\r\n", None, "line 100: expected text, found a NUL"),
        (b"ok\n\xc3", None, "line 2: expected utf-8 text"),
        (b"a\0bc\nd\n\n", None, "--encoding"),
        (TEXT.encode("utf-16")[:-1], None, "--encoding"),
        (TEXT.encode("utf-16-le"), "utf-16", "utf-16-le"),
        (TEXT.encode("utf-16"), "utf-8", "line 1: expected utf-8 text"),
        (b"\x28\xb5\x2f\xfd...", None, "stream is damaged"),
        (b"PAR1\x15...", None, "a Parquet file. Give it to `tfbridge convert`"),
    ],
)
def test_what_is_not_such_text_names_its_cause(read, monkeypatch, data, encoding, message):
    monkeypatch.setattr(decoding, "_CHUNK_BYTES", 64)
    with pytest.raises(TFBridgeError, match=message):
        read(data, encoding)


@pytest.mark.parametrize("name", ["utf-9", "hex"])
def test_an_unknown_encoding(read, name):
    with pytest.raises(ValueError, match="is not an encoding"):
        read(b"ok", name)


@compressors
@pytest.mark.parametrize("name", ["a", "a.gz", "a.bz2", "a.xz", "a.zst"])
def test_compression_is_found_from_content_in_this_process(read, monkeypatch, compress, name):
    monkeypatch.delattr(subprocess, "Popen")
    assert read(TEXT.encode(), name=name) == TEXT
    assert read(compress(TEXT.encode()) * 2, name=name) == TEXT * 2


@compressors
def test_a_cut_or_damaged_stream_is_an_error(read, compress):
    whole = compress(random.Random(0).randbytes(50_000).hex().encode())
    flipped = whole[:-6] + bytes([whole[-6] ^ 1]) + whole[-5:]
    later = [whole + b"?" + stream[1:] for stream in (whole, compress(b"the last line"))]
    for data in whole[:7], whole[:-1], whole[:30_000], flipped, *later:
        with pytest.raises(TFBridgeError, match=r"shard: .* stream is damaged"):
            read(data, name="shard")


def test_padded_xz_streams(read):
    assert read((COMPRESSORS["xz"](TEXT.encode()) + bytes(1 << 17)) * 2) == TEXT * 2


def test_zstandard_as_pzstd_and_the_largest_dumps_write_it(read):
    skippable = b"\x50\x2a\x4d\x18\4\0\0\0size"
    assert read((skippable + zstd.compress(TEXT.encode())) * 2) == TEXT * 2
    long = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    assert read(long.compress(TEXT.encode()) + long.flush()) == TEXT


def test_a_failing_disk_is_not_taken_for_damage():
    class Failing(io.BytesIO):
        def readinto(self, _):
            raise OSError(errno.EIO, "Input/output error")

    with pytest.raises(OSError, match="Input/output"):
        list(decoding.decoded_chunks("a", None, lambda _: Failing(b"ok")))


@pytest.mark.parametrize("chunk", range(4, 12))
def test_lines_keep_their_numbers_across_chunks(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(decoding, "_CHUNK_BYTES", chunk)
    (tmp_path / "a").write_bytes("one\r\n\r\n \r\n\ufeffa longer line\r\n\r\nend".encode())
    found = list(decoding.numbered_lines(str(tmp_path / "a")))
    assert found == [(1, "one"), (4, "a longer line"), (6, "end")]
