"""Writing to a real S3-protocol server, from ranks and as RLDS."""

import uuid

import pytest
from support import plain
from writing_ranks import KILLS, check_kill, check_sets, run_job

from tfbridge import Frames, write_episodes


@pytest.fixture
def bucket(s3):
    name = uuid.uuid4().hex
    s3.mkdir(name)
    return f"s3://{name}"


def objects(s3, bucket):
    return [f"s3://{key}" for key in s3.find(bucket)]


def test_each_record_is_in_the_set_once_and_nothing_else_is_there(tmp_path, s3, bucket):
    sets = check_sets(tmp_path, bucket)
    assert objects(s3, bucket) == sorted(path for paths in sets.values() for path in paths)


@pytest.mark.filterwarnings("error::UserWarning")  # The hidden files do not disturb a reader.
@pytest.mark.parametrize(("victim", "moment", "expected"), KILLS)
def test_a_killed_rank_never_leaves_part_of_a_set(tmp_path, bucket, victim, moment, expected):
    check_kill(tmp_path, f"{bucket}/out", victim, moment, expected)


def test_the_next_job_clears_what_a_killed_one_left(tmp_path, s3, bucket):
    check_kill(tmp_path, f"{bucket}/out", 0, "delivered", "old")
    assert any("unfinished" in name for name in objects(s3, bucket))
    assert run_job(tmp_path, "write_until_killed", f"{bucket}/out", 0, "never") == [None] * 3
    assert objects(s3, bucket) == [f"{bucket}/out/x-0000{n}-of-00007" for n in range(7)]


def test_splits_of_episodes(s3, bucket):
    for split, action in ("train", 1), ("val", 2), ("train", 3):
        episodes = [{"steps": {"action": [action]}}]
        write_episodes(episodes, f"{bucket}/robot/1.0.0/", split, overwrite=True)
    frames = Frames("robot", bucket, "train+val", shuffle=False)
    assert plain(frame["action"] for frame in frames) == [3, 2]
    assert len(objects(s3, bucket)) == 4
