import errno
import gc
import gzip
import os
import threading

import pytest
from support import fork_code, write

from tfbridge import RecordWriter, decode_example, read_records

PAYLOADS = [b"", b"abc", b"\0" * 5, os.urandom(200_000), b"last"]


def test_frames_equal_the_known_vectors(tmp_path):
    expected = "0000000000000000 29039807 d8ea82a2 0300000000000000 b099490e 616263 6e57f121"
    assert write(tmp_path / "f", [b"", b"abc"]).read_bytes() == bytes.fromhex(expected)


@pytest.mark.parametrize("compression", [None, "gzip", "zlib", "GZIP", ""])
@pytest.mark.parametrize("payloads", [PAYLOADS, []], ids=["some", "none"])
def test_round_trip_whatever_the_name_says(tmp_path, compression, payloads):
    assert list(read_records(write(tmp_path / "f.gz", payloads, compression))) == payloads


def test_a_mapping_is_written_as_an_example(tmp_path):
    (payload,) = read_records(write(tmp_path / "f", [{"word": "né"}]))
    assert decode_example(payload) == {"word": ["né".encode()]}


@pytest.mark.parametrize("magic", [b"\x1f\x8b", b"\x78\x9c"])
def test_a_plain_file_may_start_like_a_compressed_one(tmp_path, magic):
    payload = b"x" * int.from_bytes(magic, "little")
    files = [write(tmp_path / "a", [payload]), write(tmp_path / "b", [b"b"], "gzip")]
    assert files[0].read_bytes().startswith(magic)
    assert list(read_records(files)) == [payload, b"b"]


def test_a_record_may_span_gzip_members_even_empty_ones(tmp_path):
    plain = write(tmp_path / "plain", PAYLOADS).read_bytes()
    members = map(gzip.compress, [plain[:21], b"", plain[21:]])
    (tmp_path / "members").write_bytes(b"".join(members))
    assert list(read_records(tmp_path / "members")) == PAYLOADS


def test_a_pipe_can_be_read(tmp_path):
    content = write(tmp_path / "f", PAYLOADS, "gzip").read_bytes()
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[content], daemon=True).start()
    assert list(read_records(tmp_path / "pipe")) == PAYLOADS


def test_the_file_appears_only_on_close(tmp_path):
    writer = RecordWriter(tmp_path / "new" / "f")
    writer.write(b"one")
    assert not (tmp_path / "new" / "f").exists()
    writer.close()
    writer.close()
    assert os.listdir(tmp_path / "new") == ["f"]
    with pytest.raises(ValueError, match="closed"):
        writer.write(b"two")


def test_an_exception_leaves_the_older_file(tmp_path):
    path = write(tmp_path / "f", [b"old"])
    with pytest.raises(KeyboardInterrupt), RecordWriter(path) as writer:
        writer.write(b"new")
        raise KeyboardInterrupt
    assert os.listdir(tmp_path) == ["f"]
    assert list(read_records(path)) == [b"old"]


def test_an_unclosed_writer_warns_and_leaves_nothing(tmp_path):
    with pytest.warns(UserWarning, match="never closed"):
        RecordWriter(tmp_path / "f").write(b"one")
        gc.collect()
    assert os.listdir(tmp_path) == []


def test_what_a_killed_writer_leaves_is_not_read(tmp_path):
    write(tmp_path / "a", [b"whole"])
    code = """
        import os, sys, tfbridge
        writer = tfbridge.RecordWriter(sys.argv[1])
        writer.write(b"x" * 100_000)
        os.kill(os.getpid(), 9)
    """
    assert fork_code(code, tmp_path / "b", check=False).returncode == -9
    assert list(read_records(tmp_path)) == list(read_records(tmp_path / "*")) == [b"whole"]


def test_a_failed_write_is_never_published(tmp_path):
    code = """
        import resource, sys, tfbridge
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        writer = tfbridge.RecordWriter(sys.argv[1])
        try:
            writer.write(b"x" * 1_000_000)  # More than Python buffers.
        except OSError as error:
            print(error.errno)
        writer.close()
    """
    result = fork_code(code, tmp_path / "f", check=False)
    assert int(result.stdout) == errno.EFBIG
    assert "was not written, because of an earlier error" in result.stderr
    assert os.listdir(tmp_path) == []


def test_a_refused_record_spoils_nothing(tmp_path):
    with RecordWriter(tmp_path / "f") as writer:
        for record in "text", {"key": object()}:
            with pytest.raises(ValueError, match=r"str|object"):
                writer.write(record)
        writer.write(b"good")
    assert list(read_records(tmp_path / "f")) == [b"good"]


def test_bad_writer_arguments(tmp_path):
    with pytest.raises(ValueError, match=r"'snappy'.*'gzip'"):
        RecordWriter(tmp_path / "f", "snappy")
    with pytest.raises(ValueError, match="regular local file"):
        RecordWriter(tmp_path)


def test_a_file_that_is_removed_while_it_is_written_is_not_published_in_part(tmp_path):
    with pytest.raises(FileNotFoundError), RecordWriter(tmp_path / "f") as writer:
        writer.write(bytes(1 << 20))
        next(tmp_path.iterdir()).unlink()
        writer.write(b"last")
    assert os.listdir(tmp_path) == []
