"""What every command that writes a set promises."""

import itertools
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from support import contents, encoded, fork_code, numbered, picture, stored_ids, write

from tfbridge import ShardedWriter, TFBridgeError, read_records

COMMANDS = {
    "windows": "windows --input-file-path in/a.npy --output-file-path out --num-output",
    "images": "images in/images out/x --num-shards",
    "rebalance": "rebalance --input-path in/part-* --output-path out/x --num-output-files",
    "split": "split --data-dir out --gpus-per-host",
}


@pytest.fixture(params=COMMANDS)
def command(request, cli):
    numbered(Path("in"), 500, 100)
    np.save("in/a.npy", np.arange(12800))
    Path("in/images/a").mkdir(parents=True)
    for number in range(6):
        Path(f"in/images/a/{number}.jpg").write_bytes(encoded(picture(80, 80, number)))
    write(Path("out/train/train.tfrecords"), ({"id": n} for n in range(600)))
    Path("out/x-notes.json").write_text("{}")
    return COMMANDS[request.param].split()


def test_overwrite_replaces_the_set_and_nothing_else(cli, command):
    before = contents(Path())
    cli(*command, 2)
    two = contents(Path())
    cli(*command, 3, "--overwrite")
    three = contents(Path())
    assert (len(two), len(three)) == (len(before) + 2, len(before) + 3)
    assert "--overwrite" in cli(*command, 2, code=2)
    assert contents(Path()) == three
    cli(*command, 2, "--overwrite")
    assert contents(Path()) == two
    assert before.items() < two.items()


def test_a_full_disk_leaves_the_old_set(cli, command):
    cli(*command, 3)
    before = contents(Path())
    code = """
        import resource, runpy
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        runpy.run_module("tfbridge", run_name="__main__")
    """
    failed = fork_code(code, *command, 2, "--overwrite", check=False)
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)
    assert "File too large" in failed.stderr
    assert contents(Path()) == before


def visible_set():
    """The payloads in whatever looks like shards, or None if a reader would refuse them."""
    files = [name for name in contents(Path("out")) if "." not in name[0] and "/." not in name]
    files = [f"out/{name}" for name in files if not name.endswith((".json", "/train.tfrecords"))]
    try:
        return sorted(read_records(files))
    except TFBridgeError:
        return None


def killed_at(step, action):
    """Run `action` in a child that is killed just before its step-th change to a directory."""
    if (child := os.fork()) == 0:
        steps = itertools.count()

        def fatal(function):
            return lambda *a, **k: (
                next(steps) == step and os.kill(os.getpid(), signal.SIGKILL),
                function(*a, **k),
            )[1]

        os.replace, os.unlink, os.fsync = map(fatal, (os.replace, os.unlink, os.fsync))
        try:
            action()
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] == signal.SIGKILL


@pytest.mark.slow
@pytest.mark.parametrize("counts", [(3, 2), (2, 3), (2, 2), (None, 3)])
def test_a_kill_at_any_step_leaves_a_whole_set_or_a_plainly_broken_one(cli, command, counts):
    old, new = counts
    shutil.copytree("out", "empty")
    cli(*command, new)
    whole, finished = visible_set(), contents(Path("out"))
    for step in itertools.count():
        shutil.rmtree("out")
        shutil.copytree("empty", "out")
        if old:
            cli(*command, old)
        if not killed_at(step, lambda: cli(*command, new, "--overwrite")):
            break
        assert visible_set() in (None, whole)
        cli(*command, new, "--overwrite")
        assert contents(Path("out")) == finished
    assert step > 2 * new


@pytest.mark.parametrize(
    ("source", "prefix"),
    [
        ("in", "in/x"),
        ("in/*", "in/x"),
        ("./in/../in/p*", "in/part"),
        ("i*", "in/x"),
        ("i*/*", "in2/x"),
        ("in/**", "in/deeper/x"),
        ("link/*", "in/x"),
        ("in/*", "link/x"),
    ],
)
def test_output_that_the_input_would_match_is_refused(cli, source, prefix):
    numbered(Path("in"), 3)
    Path("link").symlink_to("in")
    before = contents(Path())
    flags = "--input-path", source, "--output-path", prefix, "--overwrite"
    assert "is matched by the input" in cli("rebalance", *flags, code=2)
    assert contents(Path()) == before


def test_an_input_is_never_removed_as_stale(cli):
    path = write(Path("d/x-00000-of-00001"), [{"id": 1}])
    Path("links").mkdir()
    Path("links/a").symlink_to(path.absolute())
    for source in path, "d/x@1", "links", "links/a":
        flags = "--input-path", source, "--output-path", "d/x", "--suffix", "", "--overwrite"
        assert "is matched by the input" in cli("rebalance", *flags, code=2)
    cli("rebalance", "--input-path", "d/x@1", "--output-path", "d/y")
    assert stored_ids(path) == stored_ids("d/y-*") == [1]


def test_windows_and_images_refuse_to_write_into_their_input(cli):
    Path("in/a").mkdir(parents=True)
    Path("in/a/a.jpg").write_bytes(encoded(picture(8, 8)))
    assert "is inside in" in cli("images", "in", "in/shards/x", code=2)
    flags = "--input-file-path", "in/a", "--output-file-path", "in/a"
    assert "is matched by the input" in cli("windows", *flags, code=2)


def test_two_writers_of_one_set(tmp_path):
    with ShardedWriter(tmp_path / "x", num_shards=1) as first:
        first.write({"id": 1})
        with pytest.raises(ValueError, match="another process is writing"):
            ShardedWriter(tmp_path / "x", num_shards=2)
    assert stored_ids(tmp_path) == [1]
