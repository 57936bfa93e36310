"""Writing to a directory that refuses what mounted buckets refuse."""

import itertools
import os
from pathlib import Path

import pytest
from support import contents, fork_code, numbered, stored_ids

from tfbridge import RecordWriter
from tfbridge.storage import mounts

# The hook sees every such call that Python makes, whichever function it goes through.
MOUNT = """
    import errno, os, resource, sys
    import numpy as np
    import tfbridge

    os.chdir(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    refused, mount = sys.argv[2].split(","), os.path.abspath("mount")

    def refuse(event, arguments):
        if event in ("open", "os.rename", "os.remove") and not isinstance(arguments[0], int):
            path = os.path.abspath(arguments[event == "os.rename"])
            if event == "open":
                is_writing = arguments[2] & (os.O_WRONLY | os.O_RDWR)
                event = "append" if is_writing and os.path.exists(path) else ""
            is_idle = event == "os.remove" and not os.path.exists(path)
            if path.startswith(mount) and event in refused and not is_idle:
                raise OSError(errno.EPERM, "refused by the mount", path)

    sys.addaudithook(refuse)
"""
EVERY_WRITER = """
    def write_all(out, **options):
        with tfbridge.RecordWriter(f"{out}/one/file", "gzip") as writer:
            for number in range(9):
                writer.write(np.random.default_rng(number).bytes(100_000))
        for name, count in ("few", 3), ("many", 100):
            with tfbridge.ShardedWriter(f"{out}/{name}/x", num_shards=count, **options) as writer:
                for number in range(200):
                    writer.write(bytes([number]) * 20_000 * (3 if count == 3 else 1))
        tfbridge.rebalance("in", f"{out}/even/x", 4, **options)
        rows = [{"id": number} for number in range(50)]
        tfbridge.write_records(rows, f"{out}/table/x", num_shards=2, shuffle=True, **options)
        tfbridge.write_windows(["a.npy", "a.npy"], f"{out}/windows", 8, 8, 2, **options)
        tfbridge.build_indexes("in", f"{out}/indexes")

    np.save("a.npy", np.arange(100))
    write_all("plain")
    write_all("mount")
    if "os.remove" not in refused:
        write_all("mount", overwrite=True)
"""


@pytest.mark.parametrize("refused", ["append", "append,os.rename"])
def test_every_writer_gives_the_same_files(tmp_path, refused):
    numbered(tmp_path / "in", 7, 5)
    (scratch := tmp_path / "scratch").mkdir()
    fork_code(MOUNT + EVERY_WRITER, tmp_path, refused, env={"TMPDIR": str(scratch)})
    assert contents(tmp_path / "mount") == contents(tmp_path / "plain")
    assert len(contents(tmp_path / "mount")) == 114 and not contents(scratch)


def test_what_cannot_be_replaced_is_refused_before_the_work(tmp_path):
    code = """
    for start in (
        lambda: tfbridge.RecordWriter("mount/one/file"),
        lambda: tfbridge.ShardedWriter("mount/set/x", num_shards=2, overwrite=True),
    ):
        with start() as writer:
            writer.write({"id": 7})
        try:
            start()
        except tfbridge.TFBridgeError as error:
            print(error)
    """
    printed = fork_code(MOUNT + code, tmp_path, "append,os.rename,os.remove").stdout
    assert printed.count("cannot be removed. Allow that, or write elsewhere") == 2
    assert stored_ids([tmp_path / "mount/one", tmp_path / "mount/set"]) == [7, 7]


def test_a_file_is_opened_once_however_long(tmp_path, monkeypatch):
    writer = RecordWriter(tmp_path / "file")
    monkeypatch.setattr(os, "open", None)
    for number in range(9):
        writer.write({"id": number, "x": bytes(100_000)})
    writer.close()
    monkeypatch.undo()
    assert stored_ids(tmp_path / "file") == list(range(9))


def test_more_writers_than_descriptors(tmp_path):
    code = """
        import resource, sys, tfbridge
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        writers = [tfbridge.RecordWriter(f"{sys.argv[1]}/{n}") for n in range(50)]
        for _ in range(2):
            for number, writer in enumerate(writers):
                writer.write({"id": number, "x": bytes(300_000)})
        for writer in writers:
            writer.close()
    """
    fork_code(code, tmp_path)
    assert stored_ids(tmp_path) == list(itertools.chain(*zip(range(50), range(50))))


@pytest.mark.parametrize(
    ("line", "kind", "can_append"),
    [
        ("corpus {} fuse.gcsfuse rw 0 0", "gcsfuse", False),
        ("mountpoint-s3 {} fuse rw 0 0", "mountpoint-s3", False),
        ("host:/data {} nfs4 rw 0 0", "nfs4", True),
        ("overlay {} fuse.fuse-overlayfs rw 0 0", None, True),
    ],
)
def test_appending_is_avoided_where_it_uploads_again(tmp_path, monkeypatch, line, kind, can_append):
    table = f"/dev/sda / ext4 rw 0 0\nauto {tmp_path} autofs rw 0 0\n{line.format(tmp_path)}"
    monkeypatch.setattr(Path, "read_text", lambda _: table)
    assert mounts.network_mount(str(tmp_path / "x")) == kind
    assert mounts.probe_abilities(str(tmp_path)) == (can_append, True, True)
    assert not os.listdir(tmp_path)
