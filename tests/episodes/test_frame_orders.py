"""Frames over ranks: epochs, resuming, streaming and mixing."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from robots import FRONT, WRIST, all_ids, columns, in_order, one_batch, rlds
from support import ROOT, ids, plain
from torch.utils.data import DataLoader
from torchvision import transforms

from tfbridge import Frames, Loader, Mix, TFRecordShards
from tfbridge.records.format.shard import Shard
from tfbridge.records.sources import spool

LENGTHS = [[4, 1, 0, 37], [3, 5], [20, 20], [9]]
FIXTURE = ROOT / "tests" / "fixtures" / "frames-v1"
RANDOM = {
    "windows": {WRIST: [-1, 0], "action": range(3)},
    "goal": [WRIST],
    "augment": transforms.ColorJitter(0.5),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return rlds(tmp_path_factory.mktemp("rlds"), LENGTHS)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return rlds(tmp_path_factory.mktemp("rlds"), LENGTHS, compression="gzip")


def rows_of(batches):
    return [
        {key: column[row] for key, column in plain(b).items()}
        for b in batches
        for row in range(len(b["id"]))
    ]


@pytest.mark.parametrize("shuffle", [False, True, "stream"])
@pytest.mark.parametrize("ranks", [1, 2, 3, 7])
@pytest.mark.parametrize("kept", [1, 3])
def test_every_frame_comes_once_an_epoch_over_any_ranks(data, shuffle, ranks, kept):
    episode = None if kept == 1 else columns("id", keep=lambda s: s["id"] % kept == 0)
    options = {"shuffle": shuffle, "episode": episode, "batch_size": 4, "remainder": "mask"}
    shares = [
        Frames(data, features=["id"], rank=n, world_size=ranks, **options) for n in range(ranks)
    ]
    epochs = []
    for epoch in 0, 1:
        found = []
        for share in shares:
            share.set_epoch(epoch)
            batches = list(share)
            assert len(batches) == len(share) == len(shares[0])
            found += [n for batch, valid in batches for n in batch["id"][valid].tolist()]
        assert sorted(found) == [n for n in all_ids(LENGTHS) if n % kept == 0]
        epochs.append(found)
    assert (epochs[0] != epochs[1]) == bool(shuffle)


@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_resume_on_other_ranks_gives_the_same_global_batches(data, is_mixed):
    def loaders(ranks):
        for rank in range(ranks):
            placement = {"batch_size": 12 // ranks, "rank": rank, "world_size": ranks, "seed": 3}
            members = [Frames(data, split=split, **RANDOM) for split in ("train[:4]", "train[4:]")]
            yield Loader(
                Mix(members, [3, 1], **placement)
                if is_mixed
                else Frames(data, **RANDOM, **placement)
            )

    def global_batches(ranks):
        return [rows_of(step) for step in zip(*ranks)][:-1]  # The last has filler.

    expected, (first, *_) = global_batches(loaders(1)), loaders(2)
    for _ in zip(range(3), first):
        state = json.loads(json.dumps(first.state_dict()))
    resumed = list(loaders(3))
    for loader in resumed:
        loader.load_state_dict(state)
    assert global_batches(resumed) == expected[3:] != []


@pytest.mark.slow
@pytest.mark.parametrize(("start", "workers"), [("fork", 2), ("spawn", 1)])
def test_workers_give_the_same_batches(data, start, workers):
    frames = Frames(data, batch_size=8, normalize={"action": "bounds"}, cache=10**5, **RANDOM)
    loader = DataLoader(frames, None, num_workers=workers, multiprocessing_context=start)
    found = plain(list(loader))
    frames.set_epoch(0)
    assert found == plain(list(Loader(frames)))
    assert isinstance(frames, TFRecordShards) and frames.info.splits == {"train": 9}


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize(
    "other",
    [columns("id", keep=lambda s: s["id"] % 1000 != 0), columns(id=lambda s: s["id"][:-1])],
)
def test_a_state_records_the_frame_counts(data, other, is_mixed):
    def loader(episode):
        frames = Frames(data, episode=episode, batch_size=None if is_mixed else 4)
        return Loader(Mix([frames], [1], batch_size=4) if is_mixed else frames)

    saved = loader(columns("id", keep=lambda s: s["id"] < s["id"][-1]))
    assert saved.dataset.num_records == loader(other).dataset.num_records
    with pytest.raises(ValueError, match="other data" if is_mixed else "frame_counts="):
        loader(other).load_state_dict(saved.state_dict())


def test_a_state_moves_to_a_compressed_copy_unless_it_is_streamed(data, packed):
    def pair(**options):
        return [Loader(Frames(directory, batch_size=4, **options)) for directory in (data, packed)]

    plain_files, compressed = pair()
    compressed.load_state_dict(plain_files.state_dict())
    assert ids(compressed) == ids(plain_files)
    plain_files, compressed = pair(shuffle="stream", shuffle_window=20)
    with pytest.raises(ValueError, match="other data"):
        compressed.load_state_dict(plain_files.state_dict())


@pytest.mark.parametrize("kind", ["shuffle", "stream"])
def test_stored_states_of_frames(kind):
    expected = json.loads((FIXTURE / "expected.json").read_text())[kind]
    options = {"shuffle": "stream", "shuffle_window": 12} if kind == "stream" else {}
    episode = columns(
        "id", "wrist", drawn=lambda _: np.random.randint(100), keep=lambda s: s["id"] != 7
    )
    flip = transforms.RandomHorizontalFlip()
    loader = Loader(
        Frames(FIXTURE, episode=episode, goal=["id"], augment=flip, batch_size=5, seed=7, **options)
    )
    loader.load_state_dict(expected["state"])
    rest = [[f["id"], f["goal/id"], f["drawn"], f["wrist"][0][0][0]] for f in rows_of(loader)]
    assert rest == expected["rest"]


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("shuffle", [True, "stream"])
def test_any_order_and_compression_gives_the_same_frames(data, packed, shuffle, compression):
    options = {"shuffle_window": 10} if shuffle == "stream" else {}
    frames = Frames(
        packed if compression else data, shuffle=shuffle, batch_size=7, **RANDOM, **options
    )
    assert sorted(rows_of(frames), key=lambda row: row["id"]) == rows_of(
        [one_batch(data, **RANDOM)]
    )


def test_a_streaming_window_mixes_many_long_episodes(tmp_path):
    def change(record, number):
        return {"steps/id": 1000 * number + np.arange(400), "about/name": ""}

    step = {
        "id": {
            "pythonClassName": "tensorflow_datasets.core.features.Scalar",
            "tensor": {"dtype": "int64"},
        }
    }
    data = rlds(tmp_path, [[0] * 50] * 2, step, change)
    batch = next(iter(Frames(data, shuffle="stream", shuffle_window=800, batch_size=800)))
    assert len(batch["episode_index"].unique()) > 30  # Whole episodes would give 2.


def test_streaming_decompresses_each_shard_once_and_keeps_few(tmp_path, monkeypatch):
    data = rlds(tmp_path, [[2, 2]] * 60, compression="gzip")
    frames = Frames(data, shuffle="stream", shuffle_window=8, batch_size=4, num_threads=1)
    inflated, kept = Counter(), []
    inflate_into, drop = Shard.inflate_into, spool.InflatedShards._drop
    monkeypatch.setattr(
        Shard, "inflate_into", lambda s, *a: inflated.update([s]) or inflate_into(s, *a)
    )
    monkeypatch.setattr(
        spool.InflatedShards, "_drop", lambda s, a: drop(s, a) or kept.append(len(s._spools))
    )
    assert sorted(ids(frames)) == all_ids([[2, 2]] * 60)
    assert set(inflated.values()) == {1} and max(kept) <= 24 and kept[-1] == 0


@pytest.mark.parametrize("shuffle", [True, "stream"])
def test_a_camera_that_one_dataset_lacks_is_black_with_a_mask(data, shuffle):
    options = {"resize": {"front": 6, "wrist": 4}, "optional_images": ["wrist"], "goal": ["wrist"]}
    options["windows"] = {"wrist": [-1, 0]}
    whole = Frames(data, episode=columns("id", "front", "wrist", source=lambda _: 0), **options)
    lacking = Frames(data, episode=columns("front", "id", source=lambda _: 1), **options)
    stored = {row["id"]: row for row in rows_of([one_batch(data, resize={FRONT: 6, WRIST: 4})])}
    rows = rows_of(Mix([whole, lacking], [1, 1], batch_size=16, shuffle=shuffle))
    assert Counter(row["source"] for row in rows) == {0: 99, 1: 99}
    for row in rows:
        assert row["front"] == stored[row["id"]][FRONT]
        assert row["wrist"][1] == (
            np.zeros((4, 4, 3)).tolist() if row["source"] else stored[row["id"]][WRIST]
        )
        assert row["wrist_is_pad"] == [
            bool(row["source"] or not row["frame_index"]),
            bool(row["source"]),
        ]
        assert row["goal/wrist_is_pad"] == bool(row["source"]) != np.any(row["goal/wrist"])


def test_a_camera_may_be_missing_from_some_episodes_and_steps(tmp_path):
    def change(record, number):
        record[f"steps/{WRIST}"][2:3] = b""
        return record

    data = rlds(tmp_path, change=change)
    episode = columns("id", wrist=lambda s: s["wrist"] if s["id"][0] else None)
    batch = one_batch(data, episode=episode, optional_images=["wrist"])
    assert batch["wrist_is_pad"].tolist() == [n < 1000 or n % 1000 == 2 for n in all_ids()]
    assert torch.equal(batch["wrist"].flatten(1).any(1).bool(), ~batch["wrist_is_pad"])
    with pytest.raises(ValueError, match="'other' of optional_images needs a size"):
        Frames(data, optional_images=["other"])
    with pytest.raises(ValueError, match="optional_images cannot take the key 'action'"):
        Frames(data, optional_images=["action"])


def test_a_mix_of_unlike_frames_is_refused_by_name(data):
    members = [in_order(data, episode=columns("id", *more)) for more in (["front"], [])]
    with pytest.raises(
        ValueError, match=r"'front' is uint8 .* in dataset 0, and absent in dataset 1"
    ):
        Mix(members, [1, 1], batch_size=2)
    assert set(next(iter(Mix(members, [1, 1], batch_size=50, collate_fn=ids)))) < set(
        all_ids(LENGTHS)
    )
