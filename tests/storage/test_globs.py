"""A glob gets the checks that a directory gets, and a list is taken as meant."""

import re

import pytest
from support import ids, shards, stored_ids, write

from tfbridge import CorruptRecordError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def make(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def files(*names):
        for number, name in enumerate(names):
            write(tmp_path / name, [{"id": number}])

    return files


def refusal(paths, message):
    """The globs that the error for these paths offers."""
    with pytest.raises(ValueError, match=f"{message}.*always taken as meant") as error:
        shards(paths)
    return re.findall(r'"([^"]+)"', str(error.value))


@pytest.mark.parametrize("pattern", ["d/a-*", "d/*-of-*", "*/a-0000[12]-*", "d/**", "d"])
def test_a_gap_that_the_pattern_would_have_matched(make, pattern):
    make("d/a-00000-of-00003", "d/a-00002-of-00003")
    rest = refusal(pattern, "a-00001-of-00003")
    assert ids(shards(rest)) == ids(shards([pattern])) == stored_ids(rest)
    with pytest.raises(FileNotFoundError):
        stored_ids(pattern)


def test_a_pattern_may_choose_some_shards(make):
    make(*(f"a-{n:05d}-of-00012" for n in range(12)), *(f"b-{n}-of-12" for n in range(1, 13)))
    assert ids(shards("a-0000[0-3]-*")) == [0, 1, 2, 3]
    assert ids(shards("a-0001*")) == [10, 11]
    assert len(shards("b-?-of-12")) == 9


def test_the_advice_for_a_name_with_a_count_works(make):
    make("a-00000-of-00003", "a-00002-of-00003")
    assert ids(shards(refusal("a@3", "a-00001-of-00003"))) == [0, 1]


def test_two_sets(make):
    make("a-0-of-1", "a-0-of-2", "a-1-of-2")
    assert [ids(shards(glob)) for glob in refusal("a-*", "2 sets")] == [[0], [1, 2]]
    assert ids(shards(["a-*"])) == ids(shards(["."])) == [0, 1, 2]


def test_each_directory_has_a_set_of_its_own(make):
    make("de/a-0-of-1", "en/a-0-of-2", "en/a-1-of-2")
    assert ids(shards("*/a-*")) == [0, 1, 2]


@pytest.mark.parametrize(
    ("names", "patterns"),
    [
        (["d/train.tfrecord", "d/test.tfrecord"], ["d", "d/*", "d/*.tfrecord", "**"]),
        (["d/train/0.rec", "d/val/0.rec"], ["d/*", "d/*/*.rec", "d/**"]),
    ],
)
def test_splits_are_joined_only_by_a_list(make, names, patterns):
    make(*names)
    for pattern in patterns:
        training, both = refusal(pattern, "named for train and")
        assert ids(shards(training)) == [0]
        assert sorted(ids(shards([both]))) == sorted(ids(shards([pattern]))) == [0, 1]


def test_records_in_a_subdirectory_need_a_choice(make):
    make("d/a.rec", "d/more/b.rec")
    assert ids(shards(refusal("d", "more holds records"))) == [1]
    assert ids(shards("d/*.rec")) == [0]


def test_parquet_beside_shards_is_a_sidecar(make, tmp_path):
    make("d/00000.tfrecord", "d/00001.tfrecord")
    for name in "d/00000.parquet", "d/00001.parquet", "alone/0.parquet":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"PAR1" + bytes(40) + b"PAR1")
    assert ids(shards("d")) == ids(shards("d/*")) == ids(shards("d/0*")) == [0, 1]
    with pytest.raises(CorruptRecordError, match="Parquet"):
        shards("alone")
