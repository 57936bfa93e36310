"""What `write_episodes` writes, opened by the real TFDS, and what TFDS wrote, written again."""

import numpy as np
import pytest
from offline_tfds import tfds, written
from support import picture, plain
from written_episodes import FILES, IMAGES, assert_same, episode, expected_steps, flat, frames_of

from tfbridge import Frames, TFDSDataset, decode_example, read_records, write_episodes

F = tfds.features
CAMERAS = ["observation/image_0", "observation/image_1"]
LENGTHS = [5, 1, 0, 9, 2]


def read_with_tfds(directory, split="train"):
    """Return each episode's own features and its steps, as flat dicts."""
    dataset = tfds.builder_from_directory(str(directory)).as_dataset(
        split=split, shuffle_files=False, read_config=tfds.ReadConfig(interleave_cycle_length=1)
    )
    episodes = []
    for read in tfds.as_numpy(dataset):
        steps = list(map(flat, read.pop("steps")))
        episodes.append((flat(read), steps))
    return episodes


def test_tfds_gives_the_values_that_were_written_as_frames_does(tmp_path):
    directory = tmp_path / "my_robot" / "1.2.0"
    splits = {
        "train": [episode(0), episode(1, length=0), *map(episode, range(2, 7))],
        "val": [episode(7)],
    }
    for split, episodes in splits.items():
        write_episodes(episodes, directory, split, images=IMAGES + FILES, max_shard_bytes=300000)

    for split, episodes in splits.items():
        read = read_with_tfds(directory, split)
        assert len(read) == len(episodes)
        for (features, steps), given in zip(read, episodes):
            metadata = given["episode_metadata"]
            metadata = {**metadata, "path": metadata["path"].encode()}
            assert_same(features, flat({"episode_metadata": metadata}))
            for step, expected in zip(steps, expected_steps(given), strict=True):
                assert_same(step, expected)
        frames = frames_of(Frames(directory, split=split, shuffle=False))
        all_steps = [step for _, steps in read for step in steps]
        for step, frame in zip(all_steps, frames, strict=True):
            assert_same(step, frame)

    dataset, info = tfds.load(
        "my_robot", data_dir=str(tmp_path), split="train[2:5]", download=False, with_info=True
    )
    assert sorted(int(read["episode_metadata"]["id"]) for read in dataset) == [2, 3, 4]
    assert (info.full_name, info.splits["train"].num_examples) == ("my_robot/1.2.0", 7)
    assert info.splits["train"].num_shards > 1
    payloads = read_records(sorted(directory.glob("*-val.*")))
    assert info.splits["val"].num_bytes == sum(map(len, payloads))


@pytest.mark.parametrize(
    ("folder", "split"),
    [("out", "train"), ("My-Robot.v2/1.0.0", "held-out"), ("3d/1.0.0", "val_2")],
)
def test_tfds_opens_a_directory_of_any_name(tmp_path, folder, split):
    write_episodes([{"steps": {"action": [7]}}], f"{tmp_path / folder}/", split)
    ((_, (step,)),) = read_with_tfds(tmp_path / folder, split)
    assert step["action"] == 7


class BridgeLike(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        observation = {
            "image_0": F.Image(shape=(24, 32, 3), encoding_format="jpeg"),
            "image_1": F.Image(shape=(8, 8, 3), encoding_format="png"),
            "state": F.Tensor(shape=(7,), dtype=np.float32),
        }
        step = {
            "observation": observation,
            "action": F.Tensor(shape=(7,), dtype=np.float32),
            "reward": F.Scalar(np.float32),
            "language_instruction": F.Text(),
            "language_embedding": F.Tensor(shape=(512,), dtype=np.float32),
            **dict.fromkeys(["is_first", "is_last", "is_terminal"], F.Scalar(np.bool_)),
        }
        metadata = {"file_path": F.Text(), "episode_id": F.Scalar(np.int32), "has_image": np.bool_}
        features = F.FeaturesDict({"steps": F.Dataset(step), "episode_metadata": metadata})
        return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

    def _split_generators(self, _):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        rng = np.random.default_rng(0)
        for number, length in enumerate(LENGTHS):
            steps = [
                {
                    "observation": {
                        "image_0": np.array(picture(24, 32, 10 * number + step)),
                        "image_1": np.array(picture(8, 8, step)),
                        "state": rng.normal(size=7).astype("f4"),
                    },
                    "action": rng.normal(size=7).astype("f4"),
                    "reward": rng.random(),
                    "language_instruction": "put the spoon in the pot",
                    "language_embedding": rng.normal(size=512).astype("f4"),
                    "is_first": step == 0,
                    "is_last": step == length - 1,
                    "is_terminal": False,
                }
                for step in range(length)
            ]
            metadata = {"file_path": f"/{number}", "episode_id": number, "has_image": True}
            yield number, {"steps": steps, "episode_metadata": metadata}


def stored_values(directory):
    """Return each record's lists that are not empty."""
    records = map(decode_example, read_records(sorted(directory.glob("*-train.*"))))
    return [
        {key: plain(values) for key, values in record.items() if len(values)} for record in records
    ]


def test_bridge_like_episodes_survive_a_round_trip_byte_for_byte(tmp_path):
    original = tmp_path / "bridge_like" / "1.0.0"
    written(BridgeLike, tmp_path, num_shards=2)
    encoded = [f"steps/{camera}" for camera in CAMERAS]
    dataset = TFDSDataset(original, shuffle=False, as_supervised=False, skip_decoding=encoded)
    write_episodes(dataset, tmp_path / "copy/1.0.0", images=CAMERAS)
    assert stored_values(tmp_path / "copy/1.0.0") == stored_values(original)

    write_episodes(dataset, original, "val", images=CAMERAS)  # A split beside TFDS's own.
    expected = read_with_tfds(original)
    assert [len(steps) for _, steps in expected] == LENGTHS
    for read in read_with_tfds(tmp_path / "copy/1.0.0"), read_with_tfds(original, "val"):
        for (features, steps), (own_features, own_steps) in zip(read, expected, strict=True):
            for found, own in zip([features, *steps], [own_features, *own_steps], strict=True):
                assert_same(found, own)
