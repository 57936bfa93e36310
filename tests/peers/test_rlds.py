"""RLDS that the real TFDS prepares, and TensorFlow's own resizing."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from offline_tfds import tfds, written
from PIL import Image
from support import picture, run

from tfbridge import Frames, as_tf_dataset
from tfbridge.backends.selection import Backend
from tfbridge.images.resizing.loading import load_lanczos

F = tfds.features
LENGTHS = [5, 1, 0, 9, 2, 4, 3]
OBSERVATION = {
    "image": F.Image(shape=(24, 32, 3), encoding_format="jpeg"),
    "wrist": F.Image(shape=(9, 7, 3), encoding_format="png"),
    "any_size": F.Image(shape=(None, None, 3), encoding_format="jpeg"),
    "grey": F.Image(shape=(12, 10, 1), encoding_format="jpeg"),
    "depth": F.Image(shape=(20, 30, 1), dtype=np.uint16),
    "float_depth": F.Image(shape=(6, 5, 1), dtype=np.float32),
    "listed_depth": F.Tensor(shape=(20, 30), dtype=np.float32),
    "counts": F.Tensor(shape=(20, 30, 1), dtype=np.int32),
    "zipped": F.Tensor(shape=(20, 30), dtype=np.float64, encoding="zlib"),
    "points": F.Tensor(shape=(None, 3), dtype=np.float32, encoding="bytes"),
    "grid": F.Tensor(shape=(None, None), dtype=np.uint8, encoding="bytes"),
    "state": F.Tensor(shape=(3,), dtype=np.float64, encoding="bytes"),
}
STEP = {
    "observation": OBSERVATION,
    "action": F.Tensor(shape=(7,), dtype=np.float64),
    "embedding": F.Tensor(shape=(512,), dtype=np.float32),
    "language": F.Text(),
    "essay": F.Text(),
    "tags": F.Tensor(shape=(2,), dtype=np.str_),
    "contacts": F.Sequence(F.Tensor(shape=(2,), dtype=np.int16)),
    "skill": F.ClassLabel(names=["push", "pull"]),
    "is_last": F.Scalar(np.bool_),
}
ABOUT = {
    "file_path": F.Text(),
    "scores": F.Sequence(F.Scalar(np.int64)),
    "goal": OBSERVATION["wrist"],
}


def step(episode, at):
    rng = np.random.default_rng([episode, at])

    def photo(height, width):
        return np.array(picture(height, width, 100 * episode + at))

    observation = {
        "image": photo(24, 32),
        "wrist": photo(9, 7),
        "any_size": photo(10 + episode, 17),
        "grey": photo(12, 10)[..., :1],
        "depth": rng.integers(0, 65536, (20, 30, 1)).astype("u2"),
        "float_depth": rng.normal(size=(6, 5, 1)).astype("f4"),
        "listed_depth": rng.normal(size=(20, 30)).astype("f4"),
        "counts": (
            rng.integers(-(2**31), 2**31, (20, 30, 1)) >> rng.integers(0, 32, (20, 30, 1))
        ).astype("i4"),
        "zipped": rng.normal(size=(20, 30)),
        "points": rng.normal(size=(at, 3)).astype("f4"),
        "grid": rng.integers(0, 9, (at + 1, 2)).astype("u1"),
        "state": rng.normal(size=3),
    }
    return {
        "observation": observation,
        "action": rng.normal(size=7),
        "embedding": rng.normal(size=512).astype("f4"),
        "language": ["", "pick up the café cup"][(episode + at // 4) % 2],
        "essay": "word " * 150 * at,
        "tags": np.array([str(at), ""], object),
        "contacts": list(rng.integers(-9, 9, (at % 3, 2)).astype("i2")),
        "skill": at % 2,
        "is_last": at == LENGTHS[episode] - 1,
    }


class Robot(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = F.FeaturesDict({"steps": F.Dataset(STEP), "episode_metadata": ABOUT})
        return tfds.core.DatasetInfo(builder=self, features=features)

    def _split_generators(self, _):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for n, length in enumerate(LENGTHS):
            about = {"file_path": f"{n}.h5", "scores": [7] * n, "goal": np.full((9, 7, 3), n, "u1")}
            yield n, {"steps": [step(n, at) for at in range(length)], "episode_metadata": about}


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    return written(Robot, tmp_path_factory.mktemp("tfds"), 3)


def episodes(builder, split="train"):
    def flat(step):
        seen = {f"observation/{key}": value for key, value in step.pop("observation").items()}
        return {**step, **seen}

    dataset = builder.as_dataset(split, read_config=tfds.ReadConfig(interleave_cycle_length=1))
    return [list(map(flat, episode["steps"].as_numpy_iterator())) for episode in dataset]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["python", "numba"])
def test_frames_equal_those_cut_from_episodes_without_tensorflow(builder, backend, tmp_path):
    splits = {split: episodes(builder, split) for split in ("train", "train[3:6]+train[:2]")}
    (tmp_path / "episodes").write_bytes(pickle.dumps(splits))
    script = Path(__file__).with_name("frames_without_tensorflow.py")
    compared = run(script, builder.data_dir, tmp_path / "episodes", backend).stdout
    assert int(compared) == 4 * sum(len(steps) for split in splits.values() for steps in split) > 96


def test_the_function_gets_the_features_of_the_whole_episode(builder):
    def standardise(episode):
        about, length = episode["episode_metadata"], len(episode["steps"]["action"])
        goal = about["goal"][np.zeros(length, int)]
        return {"goal": goal, "path": about["file_path"], "count": len(about["scores"])}

    frames = list(Frames(builder.data_dir, episode=standardise))
    assert len(frames) == sum(LENGTHS)
    for frame in frames:
        assert (
            frame["path"] == b"%d.h5" % frame["count"] and (frame["goal"] == frame["count"]).all()
        )


def like_dlimp(image, size, method="lanczos3"):
    values = tf.image.resize(image, size, method, antialias=True)
    if image.dtype.kind == "f":
        return values.numpy()
    return tf.clip_by_value(tf.round(values), 0, np.iinfo(image.dtype).max).numpy()


def assert_near(pairs):
    gaps = np.concatenate(
        [np.abs(np.asarray(found, int) - other).ravel() for found, other in pairs]
    )
    assert gaps.max() <= 1 and gaps.mean() < 0.001


@pytest.mark.parametrize("backend", ["python", "numba"])
@pytest.mark.parametrize(
    ("stored", "size"),
    [
        ((256, 256), (224, 224)),
        ((480, 640), (224, 224)),
        ((180, 320), (128, 256)),
        ((64, 64), (224, 224)),
        ((101, 67), (101, 90)),
        ((720, 1280), (61, 43)),
    ],
)
def test_lanczos3(backend, stored, size):
    # Sharp edges make it overshoot.
    noise = np.random.default_rng(0).choice(np.array([0, 255], "u1"), (*stored, 4))
    for rgba in np.array(picture(*stored).convert("RGBA")), noise:
        load_lanczos(Backend(backend))(rgba, out := np.zeros((*size, 3), np.uint8))
        assert_near([(out, like_dlimp(rgba[..., :3], size))])


def test_lanczos3_of_real_photographs(shared_data):
    pairs = []
    for path in sorted((shared_data / "imagenet" / "images").iterdir())[::10]:
        rgba = np.array(Image.open(path).convert("RGBA"))
        load_lanczos(Backend("numba"))(rgba, out := np.zeros((224, 224, 3), np.uint8))
        pairs.append((out, like_dlimp(rgba[..., :3], (224, 224))))
    assert_near(pairs)


def test_resize_takes_every_image_of_uint8(builder, backend):
    frames = list(Frames(builder.data_dir, shuffle=False, resize=(13, 21), backend=backend))
    steps = [step for episode in episodes(builder) for step in episode]
    for name in "image", "wrist", "any_size", "grey":
        key = f"observation/{name}"
        assert_near(
            (frame[key], like_dlimp(other[key], (13, 21))) for frame, other in zip(frames, steps)
        )
    assert frames[0]["observation/depth"].shape == (20, 30, 1)


def test_depth_is_resized_with_the_bilinear_filter(builder):
    keys = ["observation/depth", "observation/float_depth", "observation/listed_depth"]
    frames = Frames(builder.data_dir, shuffle=False, resize=dict.fromkeys(keys, (7, 11)))
    for frame, other in zip(frames, [frame for episode in episodes(builder) for frame in episode]):
        for key in keys:
            expected = like_dlimp(np.atleast_3d(other[key]), (7, 11), "bilinear")
            assert frame[key].numpy().dtype == other[key].dtype
            gaps = np.abs(np.atleast_3d(frame[key].numpy()) - expected)
            assert gaps.max() <= (1 if key == keys[0] else 1e-5)


def test_frames_as_a_tf_dataset(builder):
    features = ["observation/image", "action", "language"]
    frames = Frames(
        builder.data_dir, features=features, windows={"language": [-1, 0]}, batch_size=4
    )
    for frame, other in zip(frames, as_tf_dataset(frames).as_numpy_iterator()):
        assert np.array_equal(frame["observation/image"], other["observation/image"])
        assert frame["language"] == other["language"].tolist()
