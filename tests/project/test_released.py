"""Programs written against a release keep working, and what they pickled keeps opening.

The fixtures were written by the release that introduced them. Never regenerate them. A default
that is changed on purpose is edited there by hand, and has its upgrade step in the changelog.
"""

import json
import pickle

import pytest
import released
import torch
from released import FIXTURES, takes_every_call_of
from scenes import scene, shard_of
from support import encoded, picture, plain, run_code
from torch.utils.data import default_collate

from tfbridge import Loader, Ragged, TFRecordShards

BATCH = {"ids": [[1, 2, 3], [4]], "words": [[b"a"], [b"", b"bc"]]}


def pinned(name):
    return json.loads((FIXTURES / f"{name}.json").read_text())


def unpickled(name):
    return pickle.loads((FIXTURES / f"{name}.pickle").read_bytes())


def test_the_comparison_notices_what_would_break_a_call():
    def parameters(source):
        return released.parameters(eval(f"lambda {source}: None"))

    old = parameters("a, b=1, *, c=2")
    assert takes_every_call_of(old, parameters("a, b=1, d=3, *, e=4, c=2"))
    for new in "a, b=2, *, c=2", "a, d=0, b=1, *, c=2", "a, b=1", "a, b=1, *, c=2, d":
        assert not takes_every_call_of(old, parameters(new))


def test_names_and_signatures():
    now = released.signatures()
    for name, old in pinned("signatures").items():
        assert name in now
        assert now[name] is None if old is None else takes_every_call_of(old, now[name]), name


def test_flags():
    now = released.flags()
    for name, old in pinned("flags").items():
        assert {**now[name], "choices": None} == {**old, "choices": None}, name
        assert not now[name]["choices"] or set(old["choices"]) <= set(now[name]["choices"]), name


def test_whatever_is_public_is_pinned():
    """To pin a new name, argument or flag, run tests/released.py."""
    assert released.signatures() == pinned("signatures")
    assert released.flags().keys() == pinned("flags").keys()


def test_a_batch():
    for batch in unpickled("batch"), torch.load(FIXTURES / "batch.pt", weights_only=False):
        assert plain(batch) == BATCH and type(batch["ids"]) is Ragged
        assert batch["ids"].padded().tolist() == [[1, 2, 3], [4, 0, 0]]


@pytest.mark.parametrize("name", ["examples", "open-examples"])
def test_examples_still_collate_to_ragged_rows(name):
    batch = default_collate(unpickled(name))
    assert {key: plain(batch[key]) for key in BATCH} == BATCH
    assert type(batch["ids"]) is type(batch["words"]) is Ragged


@pytest.mark.parametrize("name", ["specs", "encoded-specs"])
def test_specs(tmp_path, name):
    assert unpickled(name) == released.objects(released.records(tmp_path))[name]


@pytest.mark.parametrize("name", ["imagenet", "images", "tokens"])
def test_recipes_give_what_new_ones_do(tmp_path, name):
    path = released.records(tmp_path)
    for pair in zip(unpickled(name), released.objects(path)[name]):
        old, new = (plain(Loader(TFRecordShards(path, transform=r, batch_size=2))) for r in pair)
        assert old == new and len(old) == 1


@pytest.mark.parametrize("name", ["targets", "clips"])
def test_recipes_for_scenes_and_videos_give_what_new_ones_do(tmp_path, name):
    record = {**scene(0, 1), "corners": [3, 4, 5, 6]}
    if name == "clips":
        record["image/encoded"] = [encoded(picture(8, 8, number)) for number in range(30)]
    path = shard_of(tmp_path, [record])
    recipes = unpickled(name), released.objects(released.records(tmp_path))[name]
    old, new = (plain(TFRecordShards(path, transform=recipe)) for recipe in recipes)
    assert old == new and len(old) == 1


def test_pickles_with_public_names(tmp_path):
    stored = unpickled("public-names")
    path = released.records(tmp_path)
    fresh = released.objects(path)
    assert plain(stored["batch"]) == BATCH
    for name in "examples", "open-examples":
        batch = default_collate(stored[name])
        assert {key: plain(batch[key]) for key in BATCH} == BATCH
    for name in "specs", "encoded-specs":
        assert stored[name] == fresh[name]
    for name in "imagenet", "images", "tokens":
        for pair in zip(stored[name], fresh[name]):
            old, new = (Loader(TFRecordShards(path, transform=r, batch_size=2)) for r in pair)
            assert plain(old) == plain(new)
    assert stored["normalizer"]([3.0, 9.0]).tolist() == pytest.approx([2, 9])


def test_the_info_of_a_dataset_opens_under_its_first_name():
    stored = b"ctfbridge.loading.tfds_dataset\nDatasetInfo\n(Vtoy\nNV1.0.0\nV.\n}]NtR."
    assert pickle.loads(stored).version == "1.0.0"


def test_a_normalizer():
    assert unpickled("normalizer")([3.0, 9.0]).tolist() == pytest.approx([2, 9])


def test_each_opens_in_a_process_that_has_imported_nothing():
    code = """
        import os, pickle, sys
        for path in sys.argv[1:]:
            if not os.fork():
                print(type(pickle.load(open(path, "rb"))).__name__, flush=True)
                os._exit(0)
            assert os.wait()[1] == 0, path
    """
    paths = [FIXTURES / f"{name}.pickle" for name in ("batch", "specs", "imagenet", "tokens")]
    assert run_code(code, *paths).stdout.split() == ["dict", "list", "list", "list"]
