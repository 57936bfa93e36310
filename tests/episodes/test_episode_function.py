"""The `episode` function: what it gets, what it may return, and how often it runs."""

import copy
import gc
import pickle
import random

import numpy as np
import pytest
import torch
from prepared import image, prepare, sequence, tensor
from robots import (
    FRONT,
    STEP,
    WRIST,
    all_ids,
    columns,
    in_order,
    one_batch,
    rlds,
    stored_image,
)
from support import fork_code, ids, plain
from torch.utils.data import DataLoader

from tfbridge import FeatureError, Frames, TFBridgeError, decode_image
from tfbridge.episodes import cells
from tfbridge.host.shared_log import SharedLog


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return rlds(tmp_path_factory.mktemp("rlds"))


@pytest.fixture
def no_reads(monkeypatch):
    monkeypatch.setattr(cells.CellReader, "read", lambda *_: pytest.fail("a shard was read"))
    return monkeypatch


def test_it_may_change_the_length_and_drop_episodes(data):
    def standardise(episode):
        steps = episode["steps"]
        if episode["about"]["name"] == b"episode 4":
            return None
        moves = np.diff(steps["action"], axis=0)
        return {
            "id": steps["id"][1:],
            "move": moves,
            "seen": {"image": steps["observation"]["front"][1:]},
        }

    batch = one_batch(data, episode=standardise)
    expected = [n for n in all_ids() if n % 1000 and n // 1000 != 4]
    assert ids([batch]) == expected and (batch["move"] == torch.tensor([1, -0.5])).all()
    assert batch["episode_index"].tolist() == [n // 1000 for n in expected]
    assert batch["frame_index"].tolist() == [n % 1000 - 1 for n in expected]
    assert plain(batch["seen/image"]) == [
        decode_image(stored_image(FRONT, n)).tolist() for n in expected
    ]


def test_it_runs_once_for_each_episode_and_never_in_workers_or_passes(data, tmp_path, forking):
    def standardise(episode):
        with open(tmp_path / "calls", "ab") as calls:
            calls.write(episode["about"]["name"][-1:])
        return episode

    frames = in_order(data, episode=standardise, batch_size=3)
    assert ids(frames) == ids(DataLoader(frames, None, num_workers=2)) == all_ids()
    assert (tmp_path / "calls").read_text() == "01345"


@pytest.mark.slow
def test_a_lambda_does_not_stop_spawned_workers_or_a_later_process(data, tmp_path):
    frames = in_order(data, episode=columns("id", "words", "front"), batch_size=8)
    expected = plain(list(frames))
    loader = DataLoader(frames, None, num_workers=1, multiprocessing_context="spawn")
    assert plain(list(loader)) == plain(list(copy.deepcopy(frames))) == expected
    (tmp_path / "saved").write_bytes(pickle.dumps((frames, in_order(data), expected)))
    del frames, loader
    gc.collect()
    code = """
        import pickle, sys
        from support import ids, plain
        frames, stored, expected = pickle.load(open(sys.argv[1], "rb"))
        print(plain(list(frames)) == expected, ids(stored) == ids(frames))
    """
    assert fork_code(code, tmp_path / "saved").stdout == "True True\n"


def test_two_functions_over_the_same_data_do_not_meet(data):
    def scaled(factor):
        return in_order(
            data, episode=columns(id=lambda s: s["id"] * np.where(s["id"] > 4000, factor, 1))
        )

    datasets = [scaled(1), scaled(2), scaled(1), scaled(3), scaled(2)]
    for factor, frames in zip([1, 2, 1, 3, 2], datasets):
        assert ids(frames) == [n * factor if n > 4000 else n for n in all_ids()]


def test_logs_share_memory_for_as_long_as_they_agree():
    first, second, third = (SharedLog("test") for _ in range(3))
    for log, chunks in (
        (first, [b"abc", b"def"]),
        (second, [b"a", b"bcdefg"]),
        (third, [b"ab", b"cx"]),
    ):
        for chunk in chunks:
            log.append(chunk)
    assert [bytes(log.data()) for log in (first, second, third)] == [b"abcdef", b"abcdefg", b"abcx"]
    assert first._memory is second._memory is not third._memory


def test_its_draws_follow_the_seed_and_the_episode_and_leave_the_loops_alone(data):
    def draws(seed):
        episode = columns(
            "id", drawn=lambda _: random.random() + np.random.rand() + torch.rand(()).item()
        )
        return one_batch(data, episode=episode, seed=seed)["drawn"].tolist()

    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    assert draws(1) == draws(1) != draws(2) and len(set(draws(1))) == 5
    assert before == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
    )


def test_each_episode_may_choose_its_camera(data):
    episode = columns("id", image=lambda s: s["wrist" if s["id"][0] // 1000 % 2 else "front"])
    for frame in in_order(data, episode=episode):
        number = int(frame["id"])
        expected = decode_image(stored_image(WRIST if number // 1000 % 2 else FRONT, number))
        assert np.array_equal(frame["image"], expected)
    both = one_batch(data, resize=6)
    chosen = torch.where(
        (both["episode_index"] % 2 == 1)[:, None, None, None], both[WRIST], both[FRONT]
    )
    assert torch.equal(one_batch(data, episode=episode, resize=6)["image"], chosen)


def halved(column):
    column = column.astype("f4")
    column /= 2
    return column


def halved_by_another_name(column):
    column = column.astype("f4")
    alias, spare = column, column.copy()
    alias /= 2
    np.add(column, 1, out=column)
    spare *= 0
    return column


@pytest.mark.parametrize(
    "change",
    [
        lambda c: c[::-2],
        lambda c: c[np.arange(len(c)) % 3 != 1],
        lambda c: c[[0, *range(len(c))]],
        lambda c: c[..., ::-1],
        lambda c: c[:, 2:9, :, 0],
        lambda c: c[:, :, :, [2, 0, 1]],
        lambda c: np.squeeze(c[..., :1], -1),
        lambda c: c[..., 0][..., None],
        lambda c: 1 - c.astype(np.float32) / 255,
        lambda c: c > 128,
        halved,
        halved_by_another_name,
    ],
)
def test_a_lazy_column_is_changed_as_an_array_is_and_reads_nothing(data, no_reads, change):
    frames = in_order(data, episode=columns(image=lambda s: change(s["front"])))
    no_reads.undo()
    stored = one_batch(data)
    episodes = [stored[FRONT][stored["episode_index"] == n].numpy() for n in (0, 1, 3, 4, 5)]
    expected = np.concatenate(list(map(change, episodes)))
    found = np.stack([frame["image"] for frame in frames])
    assert found.dtype == expected.dtype and np.array_equal(found, expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda c: np.concatenate([c[:, :4], c[:, 8:]], axis=1),
        lambda c: np.mean(c, axis=(1, 2)),
        lambda c: c[:, 0, :, [0, 1]].swapaxes(0, 1),
        lambda c: c - c[0],
        lambda c: c.reshape(len(c), -1),
        lambda c: [value.max() for value in c],
    ],
)
def test_anything_else_reads_the_values_with_a_warning(data, change):
    with pytest.warns(UserWarning, match="reads the values of 'steps/observation/front'"):
        found = one_batch(data, episode=columns(image=lambda s: change(s["front"])))["image"]
    stored = one_batch(data)
    episodes = [stored[FRONT][stored["episode_index"] == n].numpy() for n in (0, 1, 3, 4, 5)]
    assert np.array_equal(found, np.concatenate(list(map(change, episodes))))


def test_no_change_in_place_is_lost(data):
    def darkened(steps):
        np.subtract(steps["front"], np.ones(3, "u1"), out=steps["front"])
        return steps["front"]

    with pytest.raises(ValueError, match="in place only by a number"):
        Frames(data, episode=columns(image=darkened))


def test_text_and_single_values(data):
    episode = columns(
        "id",
        lower=lambda s: [word.decode().upper() + "é" for word in s["words"]],
        varied=lambda s: [b"\0" * (n % 3) for n in s["id"]],
        fixed=lambda s: np.char.add("n", s["id"].astype(str)),
        same=lambda _: "toy",
        number=lambda _: 0.5,
    )
    batch = one_batch(data, episode=episode)
    assert batch["lower"] == [f"TASK {n // 1000}é" for n in all_ids()]
    assert batch["varied"] == [b"\0" * (n % 3) for n in all_ids()]
    assert batch["fixed"] == [f"n{n}" for n in all_ids()]
    assert (batch["same"], batch["number"].tolist()) == (["toy"] * 20, [0.5] * 20)


def test_it_may_write_to_its_columns_and_reuse_its_own(data):
    scratch = np.zeros(10, np.int64)

    def standardise(episode):
        episode["steps"]["id"] += 1
        scratch[: len(episode["steps"]["id"])] = episode["steps"]["id"]
        return {"id": scratch[: len(episode["steps"]["id"])]}

    found = ids(in_order(data, split="train+train", episode=standardise))
    assert found == [n + 1 for n in all_ids()] * 2 and ids(in_order(data)) == all_ids()


def test_a_stored_keep_is_obeyed(tmp_path):
    def change(record, _):
        return {**record, "steps/keep": record["steps/id"] % 2}

    frames = in_order(rlds(tmp_path, step={**STEP, "keep": tensor("bool")}, change=change))
    assert ids(frames) == [n for n in all_ids() if n % 2]


def from_episode_3(usual, other):
    return lambda steps: other(steps) if steps["id"][0] >= 3000 else usual(steps)


def same(steps):
    return steps["action"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda s: s["action"][:-2], "key 'x': expected 7 steps, as 'id' has, found 5, so step 5"),
        (lambda s: s["action"][:, :1], r"key 'x': expected float32 of the shape \(2,\).*episode 0"),
        (lambda s: s["action"].astype("f8"), "key 'x': expected float32 .* found float64"),
        (lambda s: s["words"], "key 'x': expected float32 .* found bytes"),
        (lambda s: s["front"], "key 'x': expected float32 .* found uint8"),
        (lambda s: None, r"key 'x': .*optional_images=\['x'\]"),
        (lambda s: [[0] * n for n in range(7)], "key 'x': expected numbers of one shape"),
        (lambda s: [b"a"] * 6 + [None], "key 'x': .* found NoneType at step 6"),
        (lambda s: {"y": s["id"]}, "key 'x': expected a value in each step.* found none"),
        (lambda s: s["front"][np.zeros((7, 2), int)], "windows="),
    ],
)
def test_a_bad_result_names_the_episode_the_step_and_the_key(data, make, message):
    with pytest.raises(
        TFBridgeError, match=rf"00000-of-00002: record 3 at .*: episode 3: .*{message}"
    ):
        Frames(data, episode=columns("id", x=from_episode_3(same, make)))


@pytest.mark.parametrize(
    ("episode", "message"),
    [
        (lambda _: [1], "expected a dict of columns"),
        (lambda _: {}, "return None"),
        (lambda _: None, "has no steps left"),
        (columns("id", keep=lambda s: s["id"] < 0), "has no steps left"),
        (columns("id", keep=lambda s: s["id"]), "key 'keep': expected one bool"),
        (columns(keep=lambda s: s["id"] > 0), "found only 'keep'"),
        (columns(frame_index=lambda s: s["id"]), "'frame_index', and Frames adds one"),
        (
            lambda e: {"id": [1], **({"x": [1]} if len(e["steps"]["id"]) == 7 else {})},
            "no such key",
        ),
    ],
)
def test_other_bad_results(data, episode, message):
    with pytest.raises(TFBridgeError, match=message):
        Frames(data, episode=episode)


def test_a_column_of_another_episode_is_refused(data):
    seen = []
    with pytest.raises(FeatureError, match=r"episode 1: key 'image'.*another's"):
        Frames(data, episode=columns(image=lambda s: seen.append(s["front"]) or seen[0]))


def test_its_own_errors_keep_their_type_and_name_the_episode(data):
    with pytest.raises(ZeroDivisionError) as caught:
        Frames(data, episode=columns(x=from_episode_3(same, lambda _: 1 // 0)))
    if hasattr(caught.value, "add_note"):
        assert caught.value.__notes__[0].endswith("episode 3")


def test_a_dataset_with_no_steps(tmp_path):
    with pytest.raises(
        ValueError, match=r"toy has no steps: .*'steps'.*\['id', 'image', 'label'\]"
    ):
        Frames(prepare(tmp_path / "pictures"))
    with pytest.raises(ValueError, match=r"episode 0, like each of the 2 .*no steps under the key"):
        Frames(rlds(tmp_path / "empty", [[0, 0]]))


def test_stored_columns_of_different_lengths(tmp_path):
    def change(record, number):
        return {**record, "steps/id": record["steps/id"][: 5 if number == 3 else None]}

    with pytest.raises(FeatureError, match=r"record 3 at .*'steps/id': expected 7 steps.*found 5"):
        Frames(rlds(tmp_path, change=change))


def test_a_feature_that_frames_cannot_give_is_left_out_with_advice_that_works(tmp_path):
    rlds(tmp_path, step={**STEP, "views": sequence(image(8, 8, 3))})
    with pytest.warns(UserWarning, match="'steps/views' is a list of images.*features="):
        assert ids(in_order(tmp_path)) == all_ids()
    with pytest.raises(ValueError, match="Leave it out"):
        Frames(tmp_path, features=["views", "id"])
    assert one_batch(tmp_path, features=["steps/id", "observation"]).keys() > {"id", FRONT, WRIST}
