"""Programs, states and pickled datasets of version 0.1 give the batches that they gave there."""

import json
import os
import pickle
import shutil
import sys

import pytest
from released_datasets import DATASETS, FIXTURES, SHARD_TIME, as_json, chosen_epochs, two_passes
from support import plain
from torch.utils.data import DataLoader

from tfbridge import Loader

EXPECTED = json.loads((FIXTURES / "expected.json").read_text())

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the pickles name a path in /proc"),
    pytest.mark.parametrize("name", DATASETS),
]


@pytest.fixture(autouse=True)
def beside_the_shard(tmp_path, monkeypatch):
    os.utime(shutil.copy(FIXTURES / "records", tmp_path), (SHARD_TIME, SHARD_TIME))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "loader_of",
    [Loader, lambda dataset: DataLoader(dataset, None, num_workers=2, persistent_workers=True)],
    ids=["Loader", "persistent"],
)
def test_set_epoch_gives_the_same_batches(name, loader_of):
    dataset = DATASETS[name]()
    assert as_json(chosen_epochs(dataset, loader_of(dataset))) == EXPECTED[name]["chosen"]


def test_a_state_resumes_exactly(name):
    loader = Loader(DATASETS[name]())
    loader.load_state_dict(EXPECTED[name]["state"])
    assert as_json(two_passes(loader)) == EXPECTED[name]["resumed"]


def test_a_pickled_loader_and_dataset_keep_their_places(name):
    loader, dataset = pickle.loads((FIXTURES / f"{name}.pickle").read_bytes())
    assert as_json(two_passes(loader)) == EXPECTED[name]["resumed"]
    assert as_json(plain(list(dataset))) == EXPECTED[name]["pickled"]
