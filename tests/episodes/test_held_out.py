"""A held-out split is never scaled by its own statistics."""

import pytest
from prepared import features_dict, prepare, sequence, tensor
from robots import in_order

from tfbridge import Normalizer


@pytest.fixture
def data(tmp_path):
    features = {"steps": sequence(features_dict(action=tensor("float32")), "Dataset")}
    episodes = [{"steps/action": [0.0, float(top)]} for top in (8, 8, 8, 2)]
    return prepare(tmp_path / "1.0.0", features, {"train": [episodes], "val": [episodes[-1:]]})


def actions(data, split, normalizer):
    frames = in_order(data, split=split, normalize={"action": normalizer})
    return [round(float(frame["action"]), 4) for frame in frames]


@pytest.mark.parametrize("split", ["val", "train[-1:]", "train[75%:]"])
@pytest.mark.parametrize("normalizer", ["bounds", Normalizer("quantiles")])
def test_it_is_refused_and_both_ways_out_work(data, split, normalizer):
    with pytest.raises(ValueError, match=r"held-out .*training_frames.normalizer\('action'\)"):
        actions(data, split, normalizer)
    training = in_order(data, normalize={"action": "bounds"})
    assert actions(data, split, training.normalizer("action")) == [-1, -0.5]
    statistics = in_order(data, split=split).statistics("action")
    assert actions(data, split, Normalizer("bounds", statistics)) == [-1, 1]


@pytest.mark.parametrize("split", ["train", "train[:25%]", "train[1:]", "train+val", "all"])
def test_training_data_has_its_own(data, split):
    assert actions(data, split, "bounds")[:2] == [-1, 1]
