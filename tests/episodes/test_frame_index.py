"""The frame index, and what it catches."""

import gzip
import hashlib
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from prepared import tensor
from robots import (
    FRONT,
    LENGTHS,
    STEP,
    WRIST,
    all_ids,
    columns,
    flip_bit,
    in_order,
    one_batch,
    rlds,
    shards_of,
    stored_image,
)
from support import ROOT, encoded, ids, picture, plain, run_code

from tfbridge import CorruptRecordError, FeatureError, Frames, Mix
from tfbridge.episodes.index import scanning
from tfbridge.records.format import index
from tfbridge.records.sources.fetch import Fetcher

FIXTURE = ROOT / "tests" / "fixtures" / "frames-v1"


@pytest.fixture
def data(tmp_path):
    return rlds(tmp_path / "data")


@pytest.fixture
def scans(monkeypatch):
    """The shards that were scanned, by either kind of index."""
    found = []
    for module in scanning, index:
        scan = module.scan
        monkeypatch.setattr(
            module, "scan", lambda s, *a, scan=scan: found.append(s.path) or scan(s, *a)
        )
    return found


@pytest.fixture
def reads(monkeypatch):
    """The size of each read of a shard's values."""
    sizes, fill = [], Fetcher.fill

    def noted(self, buffer, runs):
        sizes.extend((runs[:, 3] - runs[:, 2]).tolist())
        return fill(self, buffer, runs)

    monkeypatch.setattr(Fetcher, "fill", noted)
    return sizes


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_each_shard_is_scanned_once_whatever_the_users_code(tmp_path, scans, compression):
    data, options = rlds(tmp_path / "data", compression=compression), {"index_dir": tmp_path / "i"}
    assert ids(in_order(data, features=["id"], **options)) == all_ids()
    for more in {}, {"episode": columns("id", "wrist")}, {"split": "train[1:5]", "resize": 4}:
        one_batch(data, **more, **options)
    assert sorted(scans) == list(map(str, shards_of(data)))
    assert len(list((tmp_path / "i").iterdir())) == 2


def test_ranks_that_start_together_divide_the_scan(tmp_path):
    code = """
        import sys, time
        from tfbridge import Frames
        from tfbridge.episodes.index import scanning
        from pathlib import Path

        scan = scanning.scan
        def slowly(shard, *rest):
            Path(sys.argv[2], sys.argv[3]).touch()
            while len(list(Path(sys.argv[2]).iterdir())) < 2:  # Until both ranks are at work.
                time.sleep(0.01)
            sys.stdout.write(shard.path.name + "\\n")
            return scan(shard, *rest)
        scanning.scan = slowly
        assert Frames(sys.argv[1], backend="python").num_records == 20
    """
    data = rlds(tmp_path / "data", [[1]] * 20)
    (tmp_path / "busy").mkdir()
    with ThreadPoolExecutor() as pool:
        ranks = pool.map(lambda n: run_code(code, data, tmp_path / "busy", n).stdout.split(), "01")
    first, second = ranks
    assert first and second and sorted(first + second) == [shard.name for shard in shards_of(data)]


def test_the_command_builds_it_ahead(data, cli, scans, tmp_path):
    assert "20 steps in 6 records of 2 file(s)" in cli(
        "index", data, "--frames", "--index-dir", "i"
    )
    scans.clear()
    assert ids(in_order(data, index_dir=tmp_path / "i")) == all_ids() and not scans
    assert "text indexes are of records" in cli("index", data, "--frames", "--to-text", "t", code=2)
    (data / "dataset_info.json").unlink()
    assert "dataset_info.json is missing" in cli("index", data, "--frames", code=2)


def test_a_stored_index_of_version_1_is_used_as_it_is(tmp_path, scans):
    stored = shutil.copytree(FIXTURE, tmp_path / "stored")
    for path in shards_of(stored):
        os.utime(path, ns=(10**18, 10**18))
    expected = json.loads((stored / "expected.json").read_text())

    def with_name(episode):
        return {**episode["steps"], "name": episode["about"]["name"]}

    batch = one_batch(stored, index_dir=stored / "indexes", episode=with_name)
    digests = {
        k: hashlib.sha256(repr(column).encode()).hexdigest() for k, column in plain(batch).items()
    }
    assert digests == expected["digests"] and scans == []


@pytest.mark.parametrize("at", [0, 9, 40, 50, 100, 200, -200, -5, -1, None])
def test_a_damaged_index_is_built_anew(data, cache, scans, at):
    expected = plain(one_batch(data))
    path = min(cache.rglob("*.tfbindex"))
    content = bytearray(path.read_bytes())
    if at is None:
        del content[-30:]
    else:
        content[at] ^= 1
    path.write_bytes(content)
    assert plain(one_batch(data)) == expected and len(scans) == 3


def test_other_features_get_another_index(data, scans):
    assert one_batch(data)["id"].dtype.itemsize == 8
    features = data / "features.json"
    features.write_text(features.read_text().replace("int64", "int16"))
    assert ids([batch := one_batch(data)]) == all_ids() and batch["id"].dtype.itemsize == 2


def test_an_unwritable_index_directory_only_warns(data, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TFBRIDGE_CACHE", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="cannot store indexes"):
        assert ids(in_order(data)) == all_ids()


def test_a_frame_is_read_alone_and_its_neighbours_in_one_piece(data, reads):
    frames = in_order(
        data,
        episode=columns("front", keep=lambda s: s["id"] == 3003),
        windows={"front": [-1, 0, 1]},
    )
    assert len(list(frames)) == 1
    used = sum(len(stored_image(FRONT, n)) for n in (3002, 3003, 3004))
    assert len(reads) == 1 and used <= reads[0] <= used + 8


def test_frames_without_large_values_read_no_shard(data, reads):
    assert ids(in_order(data, features=["id", "words", "action"])) == all_ids() and not reads


@pytest.mark.parametrize("is_open", [False, True])
def test_a_bit_flipped_in_an_image_after_indexing_is_an_error(data, backend, is_open):
    options = {"windows": {FRONT: [-1, 0]}, "batch_size": 4, "backend": backend}
    frames = in_order(data, **options)
    flip_bit(data, stored_image(FRONT, 3002))
    if is_open:
        os.utime(shards_of(data)[0])
    message = rf"record 3 at .*: episode 3, step 2: key '{FRONT}' of step 2 .*expected CRC"
    with pytest.raises(CorruptRecordError, match=message):
        list(frames if is_open else in_order(data, **options))


def test_a_bit_flipped_in_a_long_list_of_numbers_is_an_error(tmp_path):
    def change(record, _):
        return {**record, "steps/depth": np.repeat(record["steps/id"], 300).astype("f4")}

    frames = in_order(rlds(tmp_path, step={**STEP, "depth": tensor("float32", 300)}, change=change))
    assert all((frame["depth"] == frame["id"]).all() for frame in frames)
    flip_bit(tmp_path, np.full(300, 4001, "f4").tobytes())
    with pytest.raises(CorruptRecordError, match="episode 4, step 1: key 'depth'"):
        list(frames)


def test_a_bit_flipped_before_indexing_is_an_error(data):
    flip_bit(data, stored_image(WRIST, 3002))
    with pytest.raises(CorruptRecordError, match=r"record 3 at .*the payload is damaged"):
        Frames(data)


def with_image(data):
    def change(record, number):
        if number == 3:
            record[f"steps/{FRONT}"][2] = data
        return record

    return change


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (stored_image(FRONT, 0)[:-60], CorruptRecordError, "truncated JPEG"),
        (b"", CorruptRecordError, "expected a whole JPEG"),
        (
            encoded(picture(5, 5)),
            FeatureError,
            r"expected the shape \(12, 16, 3\), found \(5, 5, 3\)",
        ),
    ],
    ids=["cut", "empty", "other size"],
)
@pytest.mark.parametrize("resize", [None, 7])
def test_a_damaged_image_names_the_episode_the_step_and_the_key(
    tmp_path, data, error, message, resize
):
    frames = in_order(
        rlds(tmp_path, change=with_image(data)), windows={FRONT: [1, 2]}, resize=resize
    )
    place = rf"episode 3, step 0: key '{FRONT}' of step 2 \(feature 'steps/{FRONT}'\)"
    with pytest.raises(error, match=f"{place}: .*{message}"):
        list(frames)


@pytest.mark.parametrize("shuffle", [False, True, "stream", "mix"])
def test_skipping_fills_the_slots_of_frames_that_show_a_damaged_image(data, shuffle):
    options = {"windows": {WRIST: [-1, 0]}, "on_error": "skip"}
    if shuffle == "mix":
        frames = Mix([Frames(data, **options)], [1], batch_size=4, remainder="mask")
    else:
        frames = Frames(data, shuffle=shuffle, batch_size=4, remainder="mask", **options)
    flip_bit(data, stored_image(WRIST, 3002))
    batches = list(frames)
    found = [n for batch, valid in batches for n in batch["id"][valid].tolist()]
    assert sorted(found) == [n for n in all_ids() if n not in (3002, 3003)]
    assert (len(batches), frames.num_skipped) == (5, 2)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_skipping_leaves_out_an_episode_that_was_damaged_before_indexing(
    tmp_path, caplog, compression
):
    data = rlds(tmp_path)
    flip_bit(data, stored_image(WRIST, 1000))
    for path in shards_of(data) if compression else ():
        path.write_bytes(gzip.compress(path.read_bytes()))
    for episode in None, dict:
        batch = one_batch(data, on_error="skip", episode=episode)
        assert ids([batch]) == [n for n in all_ids() if n != 1000]
        assert np.array_equal(batch[FRONT][-1], one_batch(data, split="train[4:]")[FRONT][-1])
    assert "left out a damaged episode" in caplog.text and "record 1 at" in caplog.text
    with pytest.raises(CorruptRecordError, match="1 episodes are damaged, and 0 may be"):
        Frames(data, on_error="skip", max_skipped=0)
    with pytest.raises(CorruptRecordError, match="record 1 at"):
        Frames(data)


def test_a_long_list_that_does_not_divide_into_steps(tmp_path):
    def change(record, _):
        return {**record, "steps/depth": np.ones(300 * len(record["steps/id"]) + 1, np.int64)}

    with pytest.raises(FeatureError, match=r"record 0 .*'steps/depth': expected a multiple of 300"):
        Frames(rlds(tmp_path, LENGTHS[:1], {**STEP, "depth": tensor("int64", 300)}, change))


def test_skip_decoding_gives_the_stored_bytes(data):
    batch = one_batch(data, skip_decoding=[WRIST], windows={WRIST: [0]})
    assert batch[WRIST] == [[stored_image(WRIST, n)] for n in all_ids()]
    assert batch[FRONT].shape == (20, 12, 16, 3)
