"""The comparison is fair only if every loader delivers the same data."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from baselines import grain_packers, writers
from baselines.same_data import find_difference
from baselines.workloads import DECODING_ALONE, WORKLOADS
from generating import documents, droid_index, robots, tables
from generating.photographs import write_photographs
from generating.records import write_raw_tokens
from measuring.processes import Child, in_new_process
from packing import tokens_in
from suite import files as many_files
from suite import frames, packing, raw_arrays, writing
from support import ROOT, encoded, picture, plain, run, without_packages

from tfbridge import Frames, decode_example, read_records, write_records, write_windows

RUNNER = ROOT / "benchmarks" / "run.py"


def test_the_runner_lists_every_benchmark():
    listed = {line.split()[0] for line in run(RUNNER).stdout.splitlines()}
    modules = (ROOT / "benchmarks" / "suite").glob("[a-z]*.py")
    assert listed == {path.stem.replace("_", "-") for path in modules}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compare", "compare needs --images"),
        ("tools --seconds 1", "tools takes no --seconds"),
        ("tools --only window", "tools has no --only window. Choose from help, windows"),
        ("tools --rounds 0", "0 is less than 1"),
        ("against --other /", "/ holds no tfbridge/"),
    ],
)
def test_the_runner_names_a_wrong_option(arguments, message):
    finished = run(RUNNER, *arguments.split(), check=False)
    assert finished.returncode == 2
    assert message in finished.stderr


def test_a_child_imports_the_checkout_that_it_is_given(tmp_path):
    (tmp_path / "tfbridge").mkdir()
    (tmp_path / "tfbridge" / "__init__.py").write_text("__version__ = 'the other'")
    with Child(tmp_path) as child:
        assert child.call(eval, "__import__('tfbridge').__version__") == "the other"


def test_a_child_that_fails_shows_its_error():
    with pytest.raises(SystemExit, match="ValueError: invalid literal"):
        in_new_process(int, "no number")


@pytest.mark.usefixtures("jpegtran")
def test_the_peers_deliver_what_we_do(tmp_path):
    for number in range(16):
        image = picture(260, 300, number).point(lambda level, n=number: level // 3 + 10 * n)
        (tmp_path / f"{number}_a.jpg").write_bytes(encoded(image))
    printed = run(RUNNER, "compare", "--images", tmp_path, "--check-only", timeout=900).stdout
    for name, work in WORKLOADS.items():
        checked = [contender for contender in work.contenders if contender != DECODING_ALONE]
        assert f"{name}: the same data from {'; '.join(checked)}\n" in printed


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("name", ["tfbridge", "Images", "DALI"])
def test_other_data_is_noticed(workload, name):
    work = WORKLOADS[workload]
    rng = np.random.default_rng(0)
    rows = np.column_stack([np.arange(64), rng.normal(size=(64, 6))])
    assert find_difference(work, name, rows[::-1], rows) is None
    mismatched = np.column_stack([rows[:, 0], rows[::-1, 1:]])
    for wrong in rows[1:], rows[[0, 1] * 32], mismatched, rows * [1, 2, 2, 2, 2, 2, 2]:
        assert find_difference(work, name, wrong, rows)


def test_the_peer_of_frames_gives_the_same_frames(tmp_path):
    images = [encoded(picture(robots.SIDE, robots.SIDE, number)) for number in range(5)]
    robots.write_episodes(tmp_path / "episodes", images, robots.EPISODES_PER_SHARD)
    assert frames.differing_share(tmp_path / "episodes") < 0.001


def test_the_generated_frame_index_is_used(tmp_path):
    droid_index.write_droid_index(tmp_path / "large", tmp_path / "indexes", 2)
    dataset = Frames(tmp_path / "large", episode=frames.standardise, index_dir=tmp_path / "indexes")
    assert dataset.num_records == 2 * droid_index.EPISODES_PER_SHARD * droid_index.STEPS


@pytest.mark.parametrize("title", raw_arrays.WORKLOADS)
def test_the_peers_of_raw_arrays_give_the_same_arrays(tmp_path, title):
    work = raw_arrays.WORKLOADS[title]._replace(batch_size=2)
    files = raw_arrays.write_arrays(work, tmp_path, stored_bytes=0)
    ours = raw_arrays.digest_epoch(raw_arrays.OURS, work, files)
    assert {raw_arrays.digest_epoch(name, work, files) for name in raw_arrays.PEERS} == {ours}
    assert raw_arrays.digest_epoch(raw_arrays.OURS, work, files[1:]) != ours


def read_examples(paths):
    return plain(map(decode_example, read_records(paths)))


def test_the_example_loop_writes_the_records_that_convert_does(tmp_path):
    table = tmp_path / "t.parquet"
    tables.write_parquet(table, 300)
    writers.convert_with_tensorflow(table, str(tmp_path / "loop"))
    ours = read_examples(write_records(table, tmp_path / "x")["files"])
    assert ours == read_examples(tmp_path / "loop")
    assert len(ours) == 300
    assert max(map(len, ours)) == 20


def test_the_peers_of_the_writers_write_what_they_do(tmp_path):
    (tmp_path / "a.jpg").write_bytes(encoded(picture(260, 300)))
    for name in "ours", "theirs":
        (tmp_path / name).mkdir()
    writing.write_batches(tmp_path / "ours", 2)
    writing.write_examples(tmp_path / "theirs", 2)
    assert read_examples(tmp_path / "ours/x-*") == read_examples(tmp_path / "theirs/x")

    frames = []
    for name, write in (
        ("ours", writing.write_our_episodes),
        ("theirs", writing.write_tfds_episodes),
    ):
        write(tmp_path / name, tmp_path, "arrays to PNG", 1)
        (batch,) = Frames("robot", tmp_path / name, shuffle=False, batch_size=100)
        frames.append({key: np.asarray(values).tobytes() for key, values in batch.items()})
    assert frames[0] == frames[1]

    options = "--rounds 1 --scale 0.002 --only mapping memory"
    printed = run(RUNNER, "writing", "--images", tmp_path, *options.split(), timeout=600).stdout
    assert printed.count("times") == 5


def test_the_window_loop_writes_the_records_that_windows_does(tmp_path):
    corpus = str(tmp_path / "ids.bin")
    write_raw_tokens(corpus, 500 * writers.WINDOW_LENGTH)
    writers.write_windows_with_tensorflow(corpus, str(tmp_path / "loop"))
    ours = read_examples(write_windows(corpus, tmp_path / "ours", dtype="uint16")["files"])
    assert len(ours) == 500
    assert sorted(ours, key=str) == sorted(read_examples(tmp_path / "loop"), key=str)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_many_files_are_all_read_and_all_opened(tmp_path, is_compressed):
    directory = tmp_path / "files"
    many_files.write_files(directory, 30, 100, is_compressed)
    ways = many_files.read_bytes, many_files.read_records, many_files.open_dataset
    assert [way(directory) for way in ways] == [30] * 3


def test_make_test_gpu_is_rehearsed_with_only_the_packages_that_it_names(tmp_path):
    optional = "tensorflow hypothesis xdist timm psutil pandas pyarrow lightning fsspec xopen"
    tiny = "--rehearse --rounds 1 --seconds 0.01 --batch-size 2 --size 32 --scale 0.008"
    printed = subprocess.run(
        ["make", "-C", ROOT, "test-gpu", f"PYTHON={sys.executable}", f"ARGS={tiny}"],
        env=os.environ | without_packages(tmp_path, *optional.split()),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout
    assert int(re.search(r"(\d+) skipped, \d+ deselected", printed)[1]) > 80
    assert re.search(r"1 thread\(s\) +[\d,]+  1\.00", printed)
    _, *models = printed.split("that it loses\n")
    assert len(models) == 2
    for model in models:
        losses = model.partition("\n\n")[0].splitlines()
        assert len(losses) == 6
        assert all(re.search(r"\d  -?[\d.]+% \(", line) for line in losses)
    assert "nothing ran on a GPU.\nCUDA tests: ok\nBenchmark: ok\n" in printed


def test_the_generated_photographs_are_as_large_as_imagenets(tmp_path):
    contents = {path.read_bytes() for path in write_photographs(tmp_path / "made", 12).iterdir()}
    assert len(contents) == 12
    assert 90_000 < np.mean(list(map(len, contents))) < 135_000


def test_the_vision_benchmark_gets_like_batches_from_its_peers(tmp_path):
    for number in range(4):
        (tmp_path / f"{number}_a.jpg").write_bytes(encoded(picture(260, 300, number)))
    options = "--rounds 1 --seconds 0.1 --scale 0.05 --only segmentation detection instances video"
    printed = run(RUNNER, "vision", "--images", tmp_path, *options.split(), timeout=600).stdout
    assert printed.count("DataLoader, Pillow") == 4


@pytest.mark.parametrize("source", [grain_packers.from_files, grain_packers.from_memory])
@pytest.mark.parametrize("packer", grain_packers.PACKERS)
def test_grain_packs_the_tokens_that_we_do(tmp_path, source, packer):
    lengths = documents.draw_lengths(np.random.default_rng(0), 400)
    files = documents.write_ids(tmp_path / "ids", lengths)
    theirs = grain_packers.batches(source, packer, files, packing.LENGTH, packing.BATCH_SIZE)
    ours = packing.open_packed(files, split=packer == "split")
    assert sorted(tokens_in(theirs)) == sorted(tokens_in(ours))


def test_the_packing_benchmark_runs():
    options = "--rounds 1 --scale 0.002 --only text waste opening"
    printed = run(RUNNER, "packing", *options.split(), timeout=600).stdout
    assert [printed.count(part) for part in ("shuffled:", "padding", "ranks open")] == [2, 4, 6]
