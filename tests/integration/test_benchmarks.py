"""The comparison is fair only if every loader delivers the same data."""

import os
import re
import subprocess
import sys

import converting
import frames
import many_files
import numpy as np
import pytest
import raw_arrays
import robot_data
from photographs import write_photographs
from same_data import difference
from support import ROOT, encoded, picture, plain, run, without_packages
from workloads import WORKLOADS

from tfbridge import Frames, decode_example, read_records, write_records


@pytest.mark.usefixtures("jpegtran")
def test_the_peers_deliver_what_we_do(tmp_path):
    for number in range(16):
        image = picture(260, 300, number).point(lambda level, n=number: level // 3 + 10 * n)
        (tmp_path / f"{number}_a.jpg").write_bytes(encoded(image))
    printed = run(ROOT / "benchmarks" / "compare.py", tmp_path, "--rounds", 0).stdout
    for name, work in WORKLOADS.items():
        checked = [own for own in work.contenders if own != "decoding alone"]
        assert f"{name}: the same data from {'; '.join(checked)}\n" in printed


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("name", ["tfbridge", "Images", "DALI"])
def test_other_data_is_noticed(workload, name):
    work, rng = WORKLOADS[workload], np.random.default_rng(0)
    rows = np.column_stack([np.arange(64), rng.normal(size=(64, 6))])
    assert difference(work, name, rows[::-1], rows) is None
    mismatched = np.column_stack([rows[:, 0], rows[::-1, 1:]])
    for wrong in rows[1:], rows[[0, 1] * 32], mismatched, rows * [1, 2, 2, 2, 2, 2, 2]:
        assert difference(work, name, wrong, rows)


def test_the_peer_of_frames_gives_the_same_frames(tmp_path):
    images = [encoded(picture(robot_data.SIDE, robot_data.SIDE, number)) for number in range(5)]
    robot_data.write_episodes(tmp_path / "episodes", images, robot_data.EPISODES_A_SHARD)
    assert frames.differing_share(tmp_path / "episodes") < 0.001


def test_the_generated_frame_index_is_used(tmp_path):
    robot_data.write_large_index(tmp_path / "large", tmp_path / "indexes", 2)
    dataset = Frames(tmp_path / "large", episode=frames.standardise, index_dir=tmp_path / "indexes")
    assert dataset.num_records == 2 * robot_data.DROID_EPISODES_A_SHARD * robot_data.DROID_STEPS


@pytest.mark.parametrize("title", raw_arrays.WORKLOADS)
def test_the_peers_of_raw_arrays_give_the_same_arrays(tmp_path, title):
    work = raw_arrays.WORKLOADS[title]._replace(batch_size=2)
    files = raw_arrays.write(work, str(tmp_path / "part"), 0)
    ours = raw_arrays.digest(raw_arrays.OURS, work, files)
    assert {raw_arrays.digest(name, work, files) for name in raw_arrays.PEERS} == {ours}
    assert raw_arrays.digest(raw_arrays.OURS, work, files[1:]) != ours


def test_the_example_loop_writes_the_records_that_convert_does(tmp_path):
    converting.write_table(table := tmp_path / "t.parquet", 300)
    converting.example_loop_rate(table, loop := str(tmp_path / "loop"))
    files = write_records(table, tmp_path / "x")["files"]
    ours, theirs = (plain(map(decode_example, read_records(own))) for own in (files, loop))
    assert ours == theirs and (len(ours), max(map(len, ours))) == (300, 20)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_many_files_are_all_read_and_all_opened(tmp_path, is_compressed):
    many_files.write_files(directory := tmp_path / "files", 30, 100, is_compressed)
    ways = many_files.read_bytes, many_files.read_records, many_files.open_dataset
    assert [way(directory) for way in ways] == [30] * 3


def test_make_test_gpu_is_rehearsed_with_only_the_packages_that_it_names(tmp_path):
    optional = "tensorflow hypothesis xdist timm psutil pandas pyarrow lightning fsspec xopen"
    tiny = "--rehearse --rounds 1 --seconds 0.01 --batch-size 2 --size 32 --records 64"
    printed = subprocess.run(
        ["make", "-C", ROOT, "test-gpu", f"PYTHON={sys.executable}", f"ARGS={tiny}"],
        env=os.environ | without_packages(tmp_path, *optional.split()),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout
    assert int(re.search(r"(\d+) skipped, \d+ deselected", printed)[1]) > 100
    assert re.search(r"1 thread\(s\) +[\d,]+  1\.00", printed)
    waits = printed.partition("waits for data\n")[2].partition("\n\n")[0].splitlines()
    assert len(waits) == 7 and all(re.search(r"\d  -?[\d.]+% \(", line) for line in waits)
    assert "nothing ran on a GPU.\nCUDA tests: ok\nBenchmark: ok\n" in printed


def test_the_generated_photographs_are_as_large_as_imagenets(tmp_path):
    contents = {path.read_bytes() for path in write_photographs(tmp_path / "made", 12).iterdir()}
    assert len(contents) == 12
    assert 90_000 < np.mean(list(map(len, contents))) < 135_000
