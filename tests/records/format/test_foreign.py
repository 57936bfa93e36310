"""Intact files of other kinds, and failures of the machine, are not called damage."""

import errno
import gzip
import io
import os
import pickle
import sqlite3
import struct
import tarfile
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import frame_header, framed, shards, write

from tfbridge import CorruptRecordError, read_records, verify_records
from tfbridge.cli import reports
from tfbridge.errors import ForeignFile, StorageError
from tfbridge.records.format import foreign, salvage
from tfbridge.records.format.shard import Shard
from tfbridge.records.sources import spool

RECORDS = framed(b"hello" * 10) * 30


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


def tar(file):
    with tarfile.open(fileobj=file, mode="w") as archive:
        (member := tarfile.TarInfo("train.tfrecord")).size = len(RECORDS)
        archive.addfile(member, io.BytesIO(RECORDS))


def arrow(opener):
    def save(file):
        pa = pytest.importorskip("pyarrow")
        table = pa.table({"id": [1, 2]})
        with getattr(pa.ipc, opener)(file, table.schema) as writer:
            writer.write_table(table)

    return saved(save)


def compressed(codec):
    return pytest.importorskip("pyarrow").compress(RECORDS, codec, asbytes=True)


def hadoop(codec):
    return struct.pack(">II", len(RECORDS), len(block := compressed(codec))) + block


def database():
    (connection := sqlite3.connect("made.db")).execute("create table t (a)")
    connection.close()
    return Path("made.db").read_bytes()


def tensorflows_snappy():
    import tensorflow as tf

    records = tf.data.Dataset.from_tensor_slices([b"hello" * 10] * 30)
    tf.data.experimental.TFRecordWriter("made", "SNAPPY").write(records)
    return Path("made").read_bytes()


KINDS = [
    (".npy", lambda: saved(lambda file: np.save(file, np.eye(2)))),
    (".npz", lambda: saved(lambda file: np.savez_compressed(file, x=np.eye(2)))),
    ("tar archive", lambda: saved(tar)),
    *(("pickle", lambda n=n: pickle.dumps({"a": [1, 2]}, n)) for n in (2, 3, 4, 5)),
    ("pickle", lambda: pickle.dumps(np.eye(2), 2)),
    ("Arrow", lambda: arrow("new_file")),
    ("Arrow", lambda: arrow("new_stream")),
    ("LZ4", lambda: compressed("lz4")),
    ("LZ4 data from Hadoop", lambda: hadoop("lz4_raw")),
    ("Snappy data from Hadoop", lambda: hadoop("snappy")),
    ("Snappy", lambda: b"\xff\x06\0\0sNaPpY\0" + bytes(7) + compressed("snappy")),
    ("SQLite", database),
    ("HDF5", lambda: b"\x89HDF\r\n\x1a\n" + bytes(40)),
    ("Avro", lambda: b"Obj\x01\x04\x14avro.codec\x08null"),
    ("safetensors", lambda: struct.pack("<Q", 56) + b'{"w":{"dtype":"F32","shape":[1]}}'),
]


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        *(pytest.param(kind, make, id=kind) for kind, make in KINDS),
        pytest.param("SNAPPY", tensorflows_snappy, id="SNAPPY", marks=pytest.mark.tensorflow),
    ],
)
def test_another_kind_is_named_and_is_neither_damage_nor_skipped(tmp_path, monkeypatch, kind, make):
    monkeypatch.chdir(tmp_path)
    write(Path("d/sound"), [b"a", b"b"])
    data = make()
    for pack in bytes, gzip.compress, zlib.compress:
        Path("d/other").write_bytes(pack(data))
        for read in read_records, lambda path: shards(path, "raw", on_error="skip"):
            with pytest.raises(ForeignFile, match=f"d/other: .*seems to be .*{kind}"):
                list(read("d"))
        with pytest.warns(UserWarning, match="1 file.* could not be checked"):
            report = verify_records("d")
        assert (report["records"], report["damage"]) == (2, [])
        assert [entry["path"] for entry in report["unchecked"]] == [os.path.abspath("d/other")]
    printed = "\n".join(reports.format_verify(report))
    assert "2 intact records, 1 file(s) not checked" in printed
    assert "damage" not in printed.replace(os.getcwd(), "")


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_verify_fails_if_a_file_was_not_checked(cli, flags):
    np.save("labels.npy", np.eye(2))
    assert "NumPy" in cli("verify", "labels.npy", *flags, code=1)


def test_gzip_within_gzip(tmp_path):
    (tmp_path / "f").write_bytes(gzip.compress(gzip.compress(RECORDS)))
    with pytest.raises(ForeignFile, match="compressed again"):
        list(read_records(tmp_path / "f"))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_unknown_start_may_be_either(tmp_path, pack):
    (path := tmp_path / "f").write_bytes(pack(bytes(range(1, 200))))
    either = "either no TFRecord file or damaged at its start"
    for read in read_records, lambda path: shards(path, "raw"):
        with pytest.raises(CorruptRecordError, match=either):
            list(read(path))
    assert either in verify_records(path)["damage"][0]["message"]


@pytest.mark.parametrize("length", [0, 50, 256, 0x0280, 0x0480, 0x1F8B, 1 << 16, 0x5D0280])
def test_a_flipped_bit_in_the_first_header_is_no_other_kind(length):
    whole = int.from_bytes(frame_header(length) + b"\n\x80\x01\n" + bytes(40), "little")
    for bit in range(96):
        assert foreign.refuse_foreign_file("f", (whole ^ 1 << bit).to_bytes(56, "little")) is None


@pytest.fixture
def full_tmpdir(monkeypatch):
    if not os.path.exists("/dev/full"):
        pytest.skip("there is no /dev/full")
    full = SimpleNamespace(TemporaryFile=lambda **_: open("/dev/full", "w+b"))  # noqa: SIM115
    for module in salvage, spool:
        monkeypatch.setattr(module, "tempfile", full)


def test_a_full_tmpdir_is_not_damage(tmp_path, full_tmpdir):
    (sound := tmp_path / "sound").write_bytes(gzip.compress(RECORDS))
    (cut := tmp_path / "cut").write_bytes(gzip.compress(RECORDS[:-3]))
    assert verify_records(sound) == {"files": 1, "records": 30, "damage": []}
    with pytest.warns(UserWarning, match="could not be checked"):
        report = verify_records(cut)
    (damage,), (unchecked,) = report["damage"], report["unchecked"]
    assert (damage["record"], damage["offset"], report["records"]) == (29, 29 * 66, 29)
    assert "truncated" in damage["message"]
    assert "TMPDIR" in unchecked["message"]
    for path in sound, cut:
        with pytest.raises(OSError, match=r"No space left.*TMPDIR"):
            list(shards(path, "raw", on_error="skip"))


@pytest.mark.parametrize(
    "error", [PermissionError(errno.EACCES, "Permission denied"), StorageError("it is down")]
)
def test_a_file_that_cannot_be_read_is_not_damaged(tmp_path, monkeypatch, error):
    def at(path, real=Shard.at):
        if path.name == "a":
            raise error
        return real(path)

    for name in "ab":
        write(tmp_path / "d" / name, [b"record"])
    monkeypatch.setattr(Shard, "at", at)
    with pytest.warns(UserWarning, match="could not be checked"):
        report = verify_records(tmp_path / "d")
    assert (report["records"], report["damage"]) == (1, [])
    assert report["unchecked"][0]["message"].endswith(f"d/a: {error}")
