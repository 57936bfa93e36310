"""Statistics, `Normalizer`, and the files that hold statistics."""

import io
import json
import pickle

import numpy as np
import pytest
import torch
from robots import FRONT, columns, in_order, one_batch, rlds

from tfbridge import (
    FeatureError,
    Frames,
    Normalizer,
    TFBridgeError,
    read_statistics,
    write_statistics,
)

FIGURES = {
    "mean": [1.0, -2.0, 5.0],
    "std": [2.0, 0.5, 0.0],
    "min": [-4.0, -3.0, 5.0],
    "max": [6.0, 0.0, 5.0],
    "q01": [-3.0, -2.5, 5.0],
    "q99": [5.0, -0.5, 5.0],
}
VALUES = [[1.0, -2.0, 5.0], [6.0, -3.0, 5.0]]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return rlds(tmp_path_factory.mktemp("rlds"))


@pytest.mark.parametrize("episode", [None, columns("action", "id", keep=lambda s: s["id"] > 4000)])
def test_statistics_are_of_all_steps_before_keep_and_normalising(data, episode):
    frames, stored = Frames(data, episode=episode, normalize={"action": "bounds"}), one_batch(data)
    for key in "action", "id":
        values = stored[key].double().numpy()
        expected = [values.mean(0), values.std(0), values.min(0), values.max(0)]
        expected += list(np.quantile(values, [0.01, 0.99], axis=0))
        assert list(frames.statistics(key)) == list(FIGURES)
        for figure, other in zip(frames.statistics(key).values(), expected):
            assert figure.shape == values.shape[1:] and np.allclose(figure, other, rtol=1e-12)


def test_statistics_need_finite_numbers(data):
    with pytest.raises(ValueError, match=f"not '{FRONT}'; the frames have action, id"):
        Frames(data).statistics(FRONT)
    episode = columns(x=lambda s: np.where(s["id"] == 3005, np.nan, 1))
    with pytest.raises(FeatureError, match="episode 3, step 5: key 'x': expected finite"):
        Frames(data, episode=episode, normalize={"x": "normal"})


@pytest.mark.parametrize(
    ("method", "options", "expected"),
    [
        ("normal", {}, [[0, 0, 0], [2.5, -2, 0]]),
        ("bounds", {}, [[0, -1 / 3, -1], [1, -1, -1]]),
        ("bounds", {"zero_constant": True}, [[0, -1 / 3, 0], [1, -1, 0]]),
        ("quantiles", {}, [[0, -0.5, -1], [1, -1, -1]]),
        ("quantiles", {"clip": False, "epsilon": 1e-6}, [[0, -0.5, -1], [1.25, -1.5, -1]]),
        ("quantiles", {"mask": [True, False, False]}, [[0, -2, 5], [1, -3, 5]]),
        ("quantiles", {"mask": [1, 0, 0], "zero_constant": True}, [[0, -2, 0], [1, -3, 0]]),
    ],
)
def test_each_method_and_its_inverse(method, options, expected, device):
    normalizer = Normalizer(method, FIGURES, **options)
    is_clipped = method == "quantiles" and options.get("clip", True)
    for values in np.array(VALUES), torch.tensor([VALUES], device=device):
        found = normalizer(values)
        assert (type(found), found.dtype, found.shape) == (type(values), values.dtype, values.shape)
        assert np.allclose(found.tolist(), expected, atol=1e-5)
        back = np.array(normalizer.inverse(found).tolist()).reshape(2, 3)
        assert np.allclose(back[0], VALUES[0]) and np.allclose(back[1, 0], 5 if is_clipped else 6)


def test_frames_are_normalised_in_their_windows_and_goals(data):
    options = {"windows": {"action": [[0, 1]]}, "goal": ["action"]}
    normalize = {"action": Normalizer("normal", mask=[True, False]), "id": "bounds"}
    frames = in_order(data, normalize=normalize, batch_size=20, **options)
    (batch,), stored = frames, one_batch(data, **options)
    mean, std = (frames.statistics("action")[name][0] for name in ("mean", "std"))
    for key in "action", "goal/action":
        assert torch.allclose(batch[key][..., 0], (stored[key][..., 0] - mean) / std, atol=1e-6)
        assert torch.equal(batch[key][..., 1], stored[key][..., 1])
        assert torch.allclose(
            frames.normalizer("action").inverse(batch[key]), stored[key], atol=1e-3
        )
    assert (batch["id"].dtype, batch["id"].min(), batch["id"].max()) == (torch.float32, -1, 1)
    assert normalize["action"].statistics is None

    other = one_batch(data, split="train[4:]", normalize={"id": frames.normalizer("id")})
    assert torch.equal(other["id"], batch["id"][12:])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: Normalizer("quantiles", {"action": FIGURES}), "needs statistics that have q01"),
        (lambda _: Normalizer("normal", FIGURES, mask=[True]), r"mask in the shape \(3,\)"),
        (lambda _: Normalizer("normal", mask=["no"]), "True or False"),
        (lambda _: Normalizer("normal", {**FIGURES, "std": [1, None, 1]}), "finite numbers"),
        (lambda _: Normalizer("normal", epsilon=0), "positive"),
        (lambda _: Normalizer("normal")([1.0]), "has no statistics"),
        (lambda _: Normalizer("normal", FIGURES).inverse(np.ones((3, 1))), r"ends in \(3,\)"),
        (lambda d: Frames(d, normalize={"action": Normalizer("normal", FIGURES)}), r"\['action'\]"),
        (lambda d: Frames(d, normalize={"words": "normal"}), "holds a few numbers"),
        (lambda d: Frames(d).normalizer("action"), "not normalised"),
    ],
)
def test_what_does_not_fit_is_refused(data, make, message):
    with pytest.raises(ValueError, match=message):
        make(data)


def test_a_normalizer_goes_into_a_checkpoint():
    normalizer = Normalizer("quantiles", FIGURES, mask=[1, 1, 0], clip=False)
    torch.save({"normalizer": normalizer}, file := io.BytesIO())
    file.seek(0)
    for copy in torch.load(file)["normalizer"], pickle.loads(pickle.dumps(normalizer)):
        assert np.array_equal(copy(VALUES), normalizer(VALUES))


def test_the_file_is_openvlas_and_has_the_figures_in_use(data, tmp_path):
    given = {"q01": [0, 1], "q99": [2, 3], "mask": [True, False]}
    datasets = {
        "own": Frames(data, episode=columns("action", proprio=lambda s: s["id"][:, None])),
        "given": Frames(
            data, split="train[4:]", normalize={"action": Normalizer("quantiles", given)}
        ),
    }
    write_statistics(path := tmp_path / "new" / "dataset_statistics.json", datasets)
    content = json.loads(path.read_text())
    assert list(content["own"]) == ["action", "proprio", "num_transitions", "num_trajectories"]
    assert content["own"]["proprio"]["max"] == [5004]
    assert content["given"]["proprio"] == dict.fromkeys(FIGURES, [0, 0])  # noqa: RUF024
    assert content["given"]["action"].items() > given.items()
    assert [
        (entry["num_transitions"], entry["num_trajectories"]) for entry in content.values()
    ] == [
        (20, 5),
        (8, 2),
    ]

    read = Normalizer("quantiles", read_statistics(path, "given")["action"])
    assert np.allclose(read([[1.5, 9]]), [[0.5, 9]])
    for name, figure in read_statistics(path, "own")["action"].items():
        assert np.array_equal(figure, datasets["own"].statistics("action")[name])
    for name in None, "other":
        with pytest.raises(ValueError, match=r"has the datasets \['own', 'given'\]"):
            read_statistics(path, name)


OCTO = {name.replace("q", "p"): figure for name, figure in FIGURES.items()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "content",
    [
        {"bridge": {"action": FIGURES, "num_transitions": 3}},
        {"bridge": {"action": OCTO}},
        {"action": OCTO, "num_trajectories": 3},
        {"norm_stats": {"action": FIGURES, "state": {"mean": [0], "std": [1], "q01": None}}},
    ],
)
def test_the_files_of_openvla_octo_and_openpi(tmp_path, content, encoding):
    (tmp_path / "file").write_text(json.dumps(content), encoding)
    assert {
        k: figure.tolist() for k, figure in read_statistics(tmp_path / "file")["action"].items()
    } == FIGURES


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[1]",
        '{"a": {}}',
        '{"a": {"mean": ["1"]}}',
        '{"a": {"mean": [[1], 2]}}',
        '{"a": {"min": [1], "mask": [2]}}',
        "[" * 10**5,
    ],
    ids=lambda text: text[:40],
)
def test_a_file_of_something_else(tmp_path, text):
    with pytest.raises(FileNotFoundError):
        read_statistics(tmp_path / "file")
    (tmp_path / "file").write_text(text)
    with pytest.raises(TFBridgeError, match=r"file: expected lists of numbers .*write_statistics"):
        read_statistics(tmp_path / "file")
