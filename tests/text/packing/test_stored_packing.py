"""Token counts, packed rows and states that users have stored must mean the same in every release.

The fixtures were written by the release that introduced their format. Never regenerate them.
"""

import hashlib
import json
import os
import pickle
import shutil

import pytest
from packing import own_ids, packed, split_rows, write_documents
from support import ROOT, plain

from tfbridge import Loader, TFRecordShards, decode_example, read_records
from tfbridge.text.packing.counting import TokenCounter

FIXTURES = ROOT / "tests" / "fixtures" / "packing-v1"
SHARD_TIME = 1_700_000_000
# Enough for three blocks of best fit. Each document repeats its number.
DOCUMENTS = [[number + 1] * (number * number % 17) for number in range(4400)]
KINDS = {
    f"split={split}, shuffle={shuffle}": (split, shuffle)
    for split in (True, False)
    for shuffle in (False, True, "stream")
}


def loader(paths, kind, **options):
    split, shuffle = KINDS[kind]
    return Loader(packed(paths, 16, split, shuffle=shuffle, seed=7, batch_size=50, **options))


def digest(batches):
    return hashlib.sha256(json.dumps(plain(list(batches))).encode()).hexdigest()


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_documents(tmp_path_factory.mktemp("documents"), DOCUMENTS, 5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_saved_on_3_ranks_resumes_on_2(paths, kind, backend):
    expected = json.loads((FIXTURES / "states.json").read_text())[kind]
    assert digest(loader(paths, kind, backend=backend)) == expected["epoch"]
    for rank, rest in enumerate(expected["rest"]):
        resumed = loader(paths, kind, rank=rank, world_size=2, backend=backend)
        resumed.load_state_dict(expected["state"])
        assert digest(resumed) == rest


def test_stored_counts_and_a_pickled_recipe(tmp_path, monkeypatch):
    directory = shutil.copytree(FIXTURES, tmp_path / "copy")
    monkeypatch.chdir(directory)
    os.utime("texts", (SHARD_TIME, SHARD_TIME))
    monkeypatch.setattr(TokenCounter, "count", lambda *_: pytest.fail("it counts again"))
    recipe = pickle.loads((directory / "recipe.pickle").read_bytes())
    rows = TFRecordShards("texts", transform=recipe, index_dir="counts").packed().indexed()
    texts = [decode_example(data)["text"][0].decode() for data in read_records("texts")]
    expected = split_rows(own_ids("tokenizer.json", texts), 500)
    assert plain([rows[row] for row in range(len(rows))]) == expected
