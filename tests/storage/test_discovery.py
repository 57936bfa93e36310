import pytest
from support import write

from tfbridge import CorruptRecordError, read_records


def make(directory, *names):
    return [write(directory / name, [name.encode()]) for name in names]


def found(paths):
    return [payload.decode() for payload in read_records(paths)]


def test_directories_and_globs_sort_naturally_and_lists_keep_their_order(tmp_path):
    files = make(tmp_path, "data_10", "data_2", "data_1")
    assert found(tmp_path) == found(f"{tmp_path}/data_*") == ["data_1", "data_2", "data_10"]
    assert found(files) == found(iter(files)) == ["data_10", "data_2", "data_1"]
    assert found([f"file://{files[1]}", tmp_path / "*1"]) == ["data_2", "data_1"]


@pytest.mark.parametrize("suffix", ["", ".tfrecord.gz"])
def test_a_name_with_a_count(tmp_path, suffix):
    names = [f"train-0000{number}-of-00002{suffix}" for number in range(2)]
    files = make(tmp_path, *names)
    assert found(f"{tmp_path}/train@2{suffix}") == names
    files[1].unlink()
    with pytest.raises(FileNotFoundError, match=f"{names[1]} is missing"):
        found(f"{tmp_path}/train@2{suffix}")


@pytest.mark.parametrize("name", ["set [v2]", "take@2", "données *"])
def test_a_name_that_exists_is_no_pattern(tmp_path, name):
    make(tmp_path / name, name)
    assert found(tmp_path / name) == found(tmp_path / name / name) == [name]


def test_markers_sidecars_and_subdirectories_are_passed_over(tmp_path):
    make(tmp_path, "shard")
    (tmp_path / "nested").mkdir()
    for name in ".DS_Store _SUCCESS info.json label_map.pbtxt shard.idx labels.txt".split():  # noqa: SIM905
        (tmp_path / name).write_text("something else entirely")
    assert found(tmp_path) == ["shard"]
    make(tmp_path / "nested", "deeper")
    with pytest.warns(UserWarning, match="nested holds records but is not searched"):
        assert found(tmp_path) == ["shard"]


def test_records_that_are_passed_over_get_a_warning(tmp_path):
    make(tmp_path, "shard", "_extra")
    with pytest.warns(UserWarning, match="_extra holds records"):
        assert found(tmp_path) == ["shard"]


def test_any_other_file_in_a_directory_is_an_error(tmp_path):
    make(tmp_path, "shard")
    (tmp_path / "notes.csv").write_text("name,value\none,1\n")
    with pytest.raises(CorruptRecordError, match=r"notes\.csv.*text.*glob"):
        found(tmp_path)


def test_a_dangling_link_is_an_error(tmp_path):
    make(tmp_path, "part-0")
    (tmp_path / "part-1").symlink_to(tmp_path / "gone")
    for paths in tmp_path, tmp_path / "part-*":
        with pytest.raises(FileNotFoundError, match="part-1"):
            found(paths)


def test_a_recursive_glob_reads_each_file_once(tmp_path):
    make(tmp_path / "a", "one")
    make(tmp_path / "a" / "b", "two")
    assert sorted(found(tmp_path / "**")) == ["one", "two"]


def test_two_sets_in_a_directory_need_a_glob(tmp_path):
    make(tmp_path, "train-00000-of-00001", "validation-00000-of-00001")
    with pytest.raises(ValueError, match="2 sets") as error:
        found(tmp_path)
    assert found(str(error.value).split('"')[1]) == ["train-00000-of-00001"]


def test_a_gap_in_a_set_needs_a_list(tmp_path):
    make(tmp_path, "a-00000-of-00003", "a-00002-of-00003")
    with pytest.raises(ValueError, match="number 1 is missing") as error:
        found(tmp_path)
    assert len(found([str(error.value).split('"')[1]])) == 2


def test_a_set_may_count_from_one(tmp_path):
    make(tmp_path, "a-1-of-2", "a-2-of-2")
    assert found(tmp_path) == ["a-1-of-2", "a-2-of-2"]


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ("absent-*", "matches no file"),
        (".", "Subdirectories are not searched"),
        ([], "empty"),
        ({"a", "b"}, "order differs between ranks"),
        (None, "must be a path"),
    ],
)
def test_paths_that_name_no_data(tmp_path, monkeypatch, paths, message):
    make(tmp_path / "nested", "shard")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        read_records(paths)
