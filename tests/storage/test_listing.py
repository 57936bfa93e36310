"""Directories as people have them, on a disk and in a bucket."""

import gzip
import os
import re
import uuid
from pathlib import Path

import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import framed

from tfbridge import inspect_records, read_records, verify_records
from tfbridge.storage.discovery import find_sources
from tfbridge.storage.local import LocalPath
from tfbridge.storage.naming import listing
from tfbridge.storage.overlap import Inputs
from tfbridge.storage.remote import Url

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

MARKERS = "_SUCCESS", "_started_17", "_committed_17", "._SUCCESS.crc", "a.crc", "day=1_$folder$"
PARTS = ["out/day=1/part-0", "out/day=2/part-0", "out/day=10/part-0"]


class Tree:
    """Files below `root`, each of which has its own name as its only record."""

    def __init__(self, root):
        self.root = root

    def put(self, name, data):
        system, root = fsspec.core.url_to_fs(str(self.root))
        system.makedirs(os.path.dirname(f"{root}/{name}"), exist_ok=True)
        system.pipe_file(f"{root}/{name}", data)

    def add(self, *names):
        for name in names:
            self.put(name, framed(name.encode()))

    def mark(self, directory):
        for name in MARKERS:
            self.put(f"{directory}/{name}", b'{"added":[]}' * name.startswith("_committed"))

    def read(self, *names):
        return followed([f"{self.root}/{name}" for name in names])


def followed(paths):
    return [payload.decode() for payload in read_records(paths)]


def quoted(message):
    return re.findall(r'"([^"]+)"', str(message))


@pytest.fixture(params=["absolute", "relative", "memory"])
def tree(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    roots = {"absolute": tmp_path, "relative": ".", "memory": f"memory://{uuid.uuid4().hex}"}
    return Tree(roots[request.param])


@pytest.mark.parametrize("ending", [".tfrecord", ".tfrecords.gz", ".bin"])
@pytest.mark.parametrize("name", ["d", "d/", "d/*", "d/**", "*"])
def test_audiosets_names(tree, name, ending):
    names = [f"d/{stem}{ending}" for stem in ("-_", "_0", "_A", "__", "a0")]
    tree.add(*names)
    tree.mark("d")
    assert tree.read(name) == names


def test_shards_that_all_start_with_an_underscore(tree):
    tree.add("a/_0.tfrecord", "b/_x-0-of-1")
    assert tree.read("a", "b") == ["a/_0.tfrecord", "b/_x-0-of-1"]


@pytest.mark.parametrize("name", ["*", "*/", "**", "*/*", "**/*", "**/part-*", "day=*"])
def test_sparks_partitions(tree, name):
    tree.add(*PARTS)
    for directory in "out", "out/day=1", "out/day=3":
        tree.mark(directory)
    tree.put("out/_delta_log/0.checkpoint.parquet", b"PAR1" + bytes(20))
    tree.add("out/.spark-staging-1/part-0")
    assert tree.read(f"out/{name}") == PARTS


@pytest.mark.parametrize("name", ["out/*", "out/**", "out/**/part-*"])
def test_unfinished_output_is_left_out_with_a_warning(tree, name):
    tree.add(*PARTS, attempt := "out/_temporary/0/_temporary/attempt_1/day=1/part-0")
    with pytest.warns(UserWarning, match="_temporary.*unfinished output"):
        assert tree.read(name) == PARTS
    assert tree.read("out/_temporary/**") == tree.read(attempt) == [attempt]


@pytest.mark.parametrize("name", ["out", "out/*"])
def test_nested_partitions_need_the_glob_that_the_error_gives(tree, name):
    tree.add(*(names := ["out/y=1/m=1/part-0", "out/y=2/m=1/part-0"]))
    tree.mark("out")
    with pytest.raises(FileNotFoundError, match="Subdirectories are not searched") as error:
        tree.read(name)
    assert followed(quoted(error.value)) == names


@pytest.mark.parametrize("name", ["out", "out/*"])
def test_directories_beside_files_get_a_warning(tree, name):
    tree.add("out/part-0", "out/y=1/m=1/part-0")
    tree.put("out/indexes/part-0.tfbindex", b"TFBINDEX" + bytes(40))
    with pytest.warns(UserWarning, match="y=1 .* is not searched") as caught:
        assert tree.read(name) == ["out/part-0"]
    both = followed([f"{tree.root}/{name}", *quoted(caught[0].message)])
    assert both == tree.read("out/**") == ["out/part-0", "out/y=1/m=1/part-0"]


@pytest.mark.parametrize("name", ["out", "out/*", "out/**"])
def test_a_job_that_wrote_only_markers_is_an_error(tree, name):
    tree.mark("out")
    with pytest.raises(FileNotFoundError, match="name it"):
        tree.read(name)


@pytest.mark.parametrize("name", ["runs", "runs/*", "runs/a*", "*", "**"])
def test_the_specs_of_tf_agents(tree, name):
    tree.add("runs/a.tfrecord", "runs/a.tfrecord.spec", "runs/a2", "runs/a2.spec")
    assert tree.read(name) == ["runs/a2", "runs/a.tfrecord"]
    assert tree.read("runs/*.spec") == ["runs/a2.spec", "runs/a.tfrecord.spec"]


def test_a_spec_that_is_data_is_not_lost_in_silence(tree):
    tree.add("alone/birds.spec", "beside/birds")
    tree.put("beside/birds.spec", framed(b"one") + framed(b"two"))
    assert tree.read("alone") == ["alone/birds.spec"]
    with pytest.warns(UserWarning, match="birds.spec holds records"):
        assert tree.read("beside") == ["beside/birds"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("name", ["_old", "words.index", "_metadata", "_OLD"])
def test_records_under_a_sidecars_name(tree, name, pack):
    tree.add("d/shard")
    tree.put(f"d/{name}", pack(framed(b"odd")))
    with pytest.warns(UserWarning, match=f"{name} holds records.* name it as well"):
        assert tree.read("d") == ["d/shard"]
    assert tree.read("d", f"d/{name}") == ["d/shard", "odd"]


def test_a_glob_takes_what_it_asks_for(tree):
    tree.add("d/_old", "d/new", "e/words-0.index")
    assert tree.read("d/*") == ["d/_old", "d/new"]
    assert tree.read("e/words-*") == tree.read("e/*.index") == ["e/words-0.index"]


def test_sidecars_are_not_opened_one_by_one(tree, monkeypatch):
    for number in range(40):
        tree.add(f"d/{number}", f"d/{number}.spec", f"d/_{number}.tfrecord")
        tree.put(f"d/{number}.idx", b"0 100\n" * 9)
        tree.put(f"d/_committed_{number}", b'{"added":[],"removed":[]}')
    opened = []
    for kind in LocalPath, Url:
        counted = lambda path, *a, real=kind.open, **k: opened.append(path) or real(path, *a, **k)  # noqa: E731
        monkeypatch.setattr(kind, "open", counted)
    read_records(f"{tree.root}/d")
    assert 0 < len(opened) <= 8


@pytest.mark.parametrize(
    ("train", "others"),
    [
        (["train"], ["valid", "test"]),
        (["train.tfrecord"], ["test.tfrecord", "extra.tfrecord"]),
        (["nsynth-train.tfrecord"], ["nsynth-valid.tfrecord"]),
        (["train_0.rec", "train_1.rec"], ["val_0.rec"]),
        (["0_train", "1_train"], ["0_dev", "1_dev"]),
        (["[a]Train1"], ["[a]Test1"]),
        (["test_run_train"], ["test_run_eval"]),
        (["trainA0.tfrecord"], ["validateB1.tfrecord"]),
    ],
)
def test_joined_splits_get_a_warning_whose_globs_work(tree, train, others):
    tree.add(*(f"d/{name}" for name in train + others))
    with pytest.warns(UserWarning, match="named for train and") as caught:
        everything = tree.read("d")
    one, both = quoted(caught[0].message)
    assert followed(one) == [f"d/{name}" for name in train]
    assert followed(both) == everything
    assert len(everything) == len(train + others)


@pytest.mark.parametrize(
    "names",
    [
        "train-0 train-1",
        "latest contest restraint interval device",
        "val_0 validation_1",
        "train_test_0 train_test_1",
        "test_run_train_0 test_run_train_1",
        "airplane bus car test_tube train",
    ],
)
def test_ordinary_names_get_no_warning(tree, names):
    tree.add(*(f"d/{name}" for name in names.split()))
    assert len(tree.read("d")) == len(names.split())


def test_verify_and_inspect_say_what_they_passed_over(tree, cli):
    tree.add("d/_0.tfrecord", "d/_0.tfrecord.spec")
    tree.put("d/_SUCCESS", b"")
    for tool, command in (verify_records, "verify"), (inspect_records, "inspect"):
        report = tool(f"{tree.root}/d")
        assert report["records"] == 1
        assert [os.path.basename(path) for path in report["passed_over"]] == [
            "_0.tfrecord.spec",
            "_SUCCESS",
        ]
        assert "Passed over 2: _0.tfrecord.spec, _SUCCESS\n" in cli(command, f"{tree.root}/d")
        assert "passed_over" not in tool(f"{tree.root}/d/*.tfrecord")


def sources(tree, name, **options):
    return [source.name for source in find_sources(f"{tree.root}/{name}", **options)]


@pytest.mark.parametrize("name", ["out/day=1", "out/*", "out/*/*", "out/**"])
def test_sources_follow_the_same_rule(tree, name):
    tree.add("out/day=1/_0.json", "out/day=1/a0.json")
    tree.put("out/_delta_log/0.json", b"{}")
    for marker in "out/_SUCCESS", "out/day=1/_committed_1", "out/day=1_$folder$":
        tree.put(marker, b"")
    assert sources(tree, name) == sources(tree, name, with_markers=True) == ["_0.json", "a0.json"]


def test_sources_are_not_left_out_or_joined_in_silence(tree):
    tree.add("a/_schema.json", "a/rows.json", "b/train.py", "b/test.py")
    with pytest.warns(UserWarning, match="_schema.json is passed over"):
        assert sources(tree, "a") == ["rows.json"]
    with pytest.raises(ValueError, match=r"named for train and test.*give the glob .*b/\*"):
        sources(tree, "b")
    assert sources(tree, "b/*") == ["test.py", "train.py"]
    tree.add("c/a.csv", "c/2024/may/b.csv")
    with pytest.raises(ValueError, match=r"b.csv is like the inputs.*may/\*\*"):
        sources(tree, "c")
    assert sources(tree, "c/*.csv") == ["a.csv"]
    assert sources(tree, "b", with_markers=True) == ["test.py", "train.py"]


def test_output_may_not_go_where_a_glob_over_partitions_would_find_it(tree):
    tree.add(*PARTS)
    tree.mark("out")
    inputs = Inputs([name := f"{tree.root}/out/*"])
    for output in "out/day=1/new", "out/day=4/new", "out/new":
        assert inputs.find_matching_input(f"{tree.root}/{output}") == name
    assert inputs.find_matching_input(f"{tree.root}/other/new") is None


def test_a_local_subdirectory_is_judged_by_what_it_holds(tmp_path):
    (tree := Tree(tmp_path)).add("d/shard")
    tree.put("d/notes/a.txt", b"nothing like a record")
    assert tree.read("d") == ["d/shard"]
    tree.add("d/search_index/shard")
    with pytest.warns(UserWarning, match="search_index holds records"):
        assert tree.read("d") == ["d/shard"]


def test_a_link_in_a_partition_guards_its_target(tmp_path):
    Tree(tmp_path).add("kept", "out/_SUCCESS", "out/day=1/a")
    Path(tmp_path, "out/day=1/b").symlink_to(tmp_path / "kept")
    assert Inputs([f"{tmp_path}/out/*"]).find_matching_input(f"{tmp_path}/kept")


@given(st.text("a/01", max_size=3), st.lists(st.text("0019a-/é\udcff\n", max_size=6), unique=True))
def test_the_order_is_that_of_text_and_numbers(start, ends):
    def key(name):
        parts = re.split(r"([0-9]+)", name)
        return [int(part) if n % 2 else part for n, part in enumerate(parts)], name

    for names in (
        [start + end for end in ends],
        [f"{start}{len(end) * 37 % 100:02}" for end in ends],
    ):
        assert listing._sorted_naturally(names) == sorted(names, key=key)
