"""Which steps a frame shows: windows, goals and `keep`."""

from collections import Counter

import numpy as np
import pytest
import torch
from robots import FRONT, WRIST, all_ids, columns, in_order, one_batch, rlds, stored_image
from support import ids, plain
from torch.utils.data import default_collate

from tfbridge import Frames, TFBridgeError, TFDSDataset, decode_image

HISTORY = ["0* 0", "0 1", "1 2", "2 3"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return rlds(tmp_path_factory.mktemp("rlds"))


@pytest.fixture(scope="module")
def four_steps(tmp_path_factory):
    return rlds(tmp_path_factory.mktemp("rlds"), [[4]])


def test_a_frame_is_a_flat_dict_and_frames_come_in_order(data):
    frames = in_order(data)
    assert frames.num_records == len(frames) == 20 and frames.num_episodes == 5
    assert ids(frames) == all_ids()
    for frame in frames:
        number = int(frame["id"])
        assert frame.keys() == {
            "action",
            "id",
            "words",
            FRONT,
            WRIST,
            "episode_index",
            "frame_index",
        }
        assert (frame["episode_index"], frame["frame_index"]) == divmod(number, 1000)
        assert frame["words"] == b"task %d" % (number // 1000)
        assert np.array_equal(frame[FRONT], decode_image(stored_image(FRONT, number)))


def test_frames_of_a_real_directory_are_the_steps_of_its_episodes(shared_data):
    options = {"dataset_path": shared_data / "tfds", "split": "all", "shuffle": False}
    episodes = TFDSDataset("episodes", as_supervised=False, **options)
    steps = [step for episode in plain(episodes) for step in episode["steps"]]
    frames = plain(Frames("episodes", **options))
    assert len(frames) == len(steps) > 30
    for frame, step in zip(frames, steps):
        seen = {f"observation/{key}": value for key, value in step.pop("observation").items()}
        assert frame.items() > {**step, **seen}.items()


def test_a_batch_is_its_frames_collated(data):
    options = {"windows": {FRONT: [-1, 0], "words": [0, 1], "action": [[0, 1], [2, 3]]}}
    assert plain(one_batch(data, **options)) == plain(
        default_collate(list(in_order(data, **options)))
    )


def spelled(directory, action, episode=None):
    """The history and the actions of each frame, written as the steps' numbers."""
    standardise = episode or columns(seen=lambda s: s["id"], action=lambda s: s["id"])
    batch = one_batch(directory, episode=standardise, windows={"seen": [-1, 0], "action": action})
    pairs = zip(batch["seen"].tolist(), batch["seen_is_pad"].tolist())
    history = [" ".join(f"{n}{'*' * pad}" for n, pad in zip(*pair)) for pair in pairs]
    return history, batch


def digits(rows):
    return ["".join(map(str, row)) for row in np.asarray(rows).tolist()]


def test_octos_column_of_the_worked_example(four_steps):
    def chunks(steps):
        return steps["id"][np.minimum(np.arange(4)[:, None] + np.arange(3), 3)]

    expected = [["012", "012"], ["012", "123"], ["123", "233"], ["233", "333"]]
    history, batch = spelled(four_steps, [-1, 0], columns(seen=lambda s: s["id"], action=chunks))
    assert history == HISTORY and list(map(digits, batch["action"])) == expected

    # Offsets are clamped one by one, so they differ only in the chunk of a masked history step.
    history, batch = spelled(four_steps, np.add.outer([-1, 0], range(3)))
    assert history == HISTORY
    assert list(map(digits, batch["action"])) == [["001", "012"], *expected[1:]]
    masks = [["100", "000"], ["000", "000"], ["000", "001"], ["001", "011"]]
    assert list(map(digits, batch["action_is_pad"].int())) == masks


def test_openvlas_column_of_the_worked_example(four_steps):
    history, batch = spelled(four_steps, range(-1, 3))
    is_neutral = batch["action_is_pad"] & (torch.arange(-1, 3) > 0)
    assert history == HISTORY
    assert digits(np.where(is_neutral, "z", batch["action"])) == ["0012", "0123", "123z", "23zz"]


def test_ofts_column_of_the_worked_example(four_steps):
    def keep(steps):
        return np.arange(len(steps["id"])) < len(steps["id"]) - 2

    episode = columns(seen=lambda s: s["id"], action=lambda s: s["id"], keep=keep)
    history, batch = spelled(four_steps, range(-1, 3), episode)
    assert (history, digits(batch["action"])) == (HISTORY[:2], ["0012", "0123"])
    assert "keep" not in batch


def test_openpis_column_of_the_worked_example(four_steps):
    batch = one_batch(four_steps, windows={"id": range(3)})
    assert digits(batch["id"]) == ["012", "123", "233", "333"]
    assert batch[FRONT].shape == (4, 12, 16, 3)


def test_a_window_never_reaches_another_episode(data):
    batch = one_batch(data, windows={"id": [-(2**62), -3, 3, 2**62], WRIST: [-3, 3]})
    assert (batch["id"] // 1000 == batch["episode_index"][:, None]).all()
    assert batch["id_is_pad"][:, [0, 3]].all() and not (batch["id"][:, 0] % 1000).any()
    for numbers, images in zip(batch["id"][:, 1:3].tolist(), batch[WRIST]):
        assert plain(images) == [decode_image(stored_image(WRIST, n)).tolist() for n in numbers]


def test_keep_chooses_frames_and_windows_see_every_step(data):
    episode = columns("id", keep=lambda s: (s["id"] % 2 == 1) | (s["id"] < 3000))
    batch = one_batch(data, episode=episode, windows={"id": [-1, 0]})
    kept = [n for n in all_ids() if n % 2 or n < 3000]
    assert batch["id"].tolist() == [[n - (n % 1000 > 0), n] for n in kept]
    assert batch["frame_index"].tolist() == [n % 1000 for n in kept]


@pytest.mark.parametrize(
    ("distance", "expected"),
    [
        ((1, None), [{1, 2, 3}, {2, 3}, {3}, {3}]),
        ((0, None), [{0, 1, 2, 3}, {1, 2, 3}, {2, 3}, {3}]),
        ((0, 1), [{0, 1}, {1, 2}, {2, 3}, {3}]),
    ],
)
def test_a_goal_is_drawn_evenly_from_later_steps_for_each_visit(four_steps, distance, expected):
    frames = in_order(
        four_steps, features=["id"], goal=["id"], goal_distance=distance, batch_size=4
    )
    goals = []
    for epoch in range(400):
        frames.set_epoch(epoch)
        (batch,) = frames
        assert torch.equal(batch["goal/id"], batch["goal_index"])
        goals.append(batch["goal_index"].tolist())
    for drawn, allowed in zip(map(Counter, zip(*goals)), expected):
        assert drawn.keys() == allowed and min(drawn.values()) > 0.7 * 400 / len(allowed)


def test_a_goal_image_is_that_of_its_step_even_if_the_step_is_not_kept(data):
    episode = columns("id", "front", keep=lambda s: s["id"] % 1000 == 0)
    for frame in Frames(data, episode=episode, goal=["id", "front"], windows={"front": [-1, 0]}):
        expected = decode_image(stored_image(FRONT, int(frame["goal/id"])))
        assert np.array_equal(frame["goal/front"], expected)
        assert frame["goal/id"] > frame["id"] or frame["episode_index"] == 1


@pytest.mark.parametrize("argument", ["windows", "resize", "augment", "normalize", "goal"])
def test_an_unknown_key_is_named_with_the_known_ones(data, argument):
    value = {"windows": [0], "resize": 8, "augment": abs, "normalize": "normal", "goal": None}
    given = ["image"] if argument == "goal" else {"image": value[argument]}
    message = f"episode 0, step 0: {argument} names the key 'image'.* action, id, {FRONT}"
    with pytest.raises(TFBridgeError, match=message):
        Frames(data, **{argument: given})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"windows": [-1, 0]}, "windows must give each key offsets"),
        ({"windows": {"id": 2}}, r"windows\['id'\] must be a list of offsets"),
        ({"windows": {"id": []}}, "must be a list of offsets"),
        ({"windows": {"id": [0.5]}}, "must be a list of offsets"),
        ({"windows": {"id": [[0], [1, 2]]}}, "lists of one length"),
        ({"goal": True}, "goal must be a list of keys"),
        ({"goal_distance": 3}, "the fewest and the most"),
        ({"goal_distance": (3, 2)}, "at least 3"),
        ({"resize": (1, 2, 3)}, "a height and a width"),
        ({"resize": 0}, "at least 1"),
        ({"resize": 10**6}, "image pixels"),
        ({"augment": "flip"}, "augment must be a function"),
        ({"normalize": "normal"}, "give each key"),
        ({"normalize": {"id": "q99"}}, "'quantiles'"),
        ({"episode": {}}, "function of one episode"),
        ({"transform": 3}, "function of one frame"),
        ({"as_supervised": True}, "as_supervised"),
        ({"features": ["actions"]}, "no feature 'actions'; toy has about/name, steps/action"),
        ({"features": ["about"]}, "nothing of the steps"),
    ],
)
def test_a_bad_argument_is_refused_before_any_scan(data, cache, options, message):
    with pytest.raises(ValueError, match=message):
        Frames(data, **options)
    assert not list(cache.rglob("*.tfbindex"))


def test_an_episodes_text_that_is_absent_is_empty(tmp_path):
    def without_name(record, number):
        return {key: value for key, value in record.items() if key != "about/name" or number}

    def named(episode):
        ids = episode["steps"]["id"]
        return {"id": ids, "name": np.array([len(episode["about"]["name"])] * len(ids))}

    data = rlds(tmp_path, [[1, 1]], change=without_name)
    assert [int(frame["name"]) for frame in Frames(data, episode=named)] == [0, len("episode 1")]
