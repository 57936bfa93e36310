import contextlib
import io
import json
import weakref

import numpy as np
import pytest
import torch
from PIL import Image
from support import contents, encoded, picture, plain, run_code
from written_episodes import FILES, IMAGES, assert_same, episode, expected_steps, flat, frames_of

from tfbridge import (
    Frames,
    TFBridgeError,
    TFDSDataset,
    decode_example,
    decode_image,
    read_records,
    write_episodes,
)
from tfbridge.storage import staging

pytestmark = pytest.mark.filterwarnings("ignore:torch .* has no uint64")


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "my_robot" / "1.0.0"


def whole_episodes(directory, split="train", **options):
    return TFDSDataset(directory, split=split, shuffle=False, as_supervised=False, **options)


def actions(directory, split="train"):
    return [plain(frame["action"]) for frame in Frames(directory, split=split, shuffle=False)]


def acting(*values, **more):
    return {"steps": {"action": np.array(values, np.float32), **more}}


def test_frames_gives_every_value_back_with_its_dtype(tmp_path, directory):
    episodes = [episode(number) for number in range(6)]
    report = write_episodes(
        iter(episodes), directory, images=IMAGES + FILES, max_shard_bytes=300000
    )
    assert (report["episodes"], report["steps"], len(report["files"])) == (6, 13, 4)
    assert report["directory"] == str(directory)
    assert list(contents(directory)) == [
        "dataset_info.json",
        "features.json",
        *(f"my_robot-train.tfrecord-0000{shard}-of-00004" for shard in range(4)),
    ]
    frames = frames_of(Frames("my_robot", tmp_path, shuffle=False))
    steps = [step for written in episodes for step in expected_steps(written)]
    assert len(frames) == len(steps)
    for frame, step in zip(frames, steps):
        assert_same(frame, step)
    for read, written in zip(whole_episodes(directory), episodes):
        metadata = written["episode_metadata"]
        assert_same(read["episode_metadata"], {**metadata, "path": metadata["path"].encode()})


def test_a_round_trip_through_a_dataset_changes_no_byte(tmp_path, directory, monkeypatch):
    keys = IMAGES + FILES
    episodes = [episode(number) for number in range(4)]
    if not hasattr(torch, "uint16"):  # That torch widens them as it reads.
        for written in episodes:
            for size in "scalar", "small", "large":
                for dtype in "uint16", "uint32", "uint64":
                    del written["steps"][size][dtype]
    first = write_episodes(episodes, directory, images=keys)
    stored = decode_example(next(read_records(first["files"])))
    assert stored["steps/observation/jpeg"] == episodes[0]["steps"]["observation"]["jpeg"]

    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "3")
    dataset = whole_episodes(
        directory, skip_decoding=[f"steps/{key}" for key in keys], batch_size=3
    )
    second = write_episodes(dataset, tmp_path / "copy/my_robot/1.0.0", images=keys)
    for records in zip(read_records(first["files"]), read_records(second["files"])):
        assert plain(decode_example(records[0])) == plain(decode_example(records[1]))
    assert second["episodes"] == 4
    for name in "features.json", "dataset_info.json":
        copied = tmp_path / "copy/my_robot/1.0.0" / name
        assert json.loads(copied.read_text()) == json.loads((directory / name).read_text())


def test_columns_may_come_in_any_usual_form(tmp_path, directory):
    photo = picture(8, 8)
    pixels = np.asarray(photo)
    (tmp_path / "photo.png").write_bytes(png := encoded(photo, "PNG"))
    cameras = {
        "tensor": torch.tensor(np.stack([pixels, pixels])),
        "pillow": [photo, photo],
        "paths": [tmp_path / "photo.png"] * 2,
        "objects": np.array([png, png], object),
        "rows": np.frombuffer(png * 2, np.uint8).reshape(2, -1),
        "shared": png,
    }
    steps = {
        **cameras,
        "flat/grey": np.zeros((2, 8, 8), np.uint8),
        "tensors": [torch.ones(2, requires_grad=True), torch.ones(2)],
        "big-endian": np.array([1, 2], ">i4"),
        "strings": np.array(["a", "bc"]),
        "reward": [0, 0.1],
        "task": "lift",
        "is_terminal": [False, False],
    }
    images = [*cameras, "steps/flat/grey", "goal"]
    write_episodes([{"steps": steps, "goal": pixels}], directory, images=images)
    (read,) = whole_episodes(directory)
    assert np.array_equal(read["goal"], pixels)
    expected = {
        **dict.fromkeys(cameras, pixels),
        "flat/grey": np.zeros((8, 8, 1), np.uint8),
        "tensors": np.ones(2, np.float32),
        "big-endian": np.int32(2),
        "strings": b"bc",
        "reward": 0.1,
        "task": b"lift",
        "is_first": False,
        "is_last": True,
        "is_terminal": False,
    }
    assert_same(flat(read["steps"][1]), expected)


@pytest.mark.parametrize(("mode", "channels"), [("P", 3), ("LA", 4), ("L", 1), ("1", 1)])
def test_files_are_declared_so_that_they_lose_nothing(directory, mode, channels):
    file = encoded(picture(8, 8).convert(mode), "PNG")
    write_episodes([{"steps": {"image": [file]}}], directory, images="image")
    (frame,) = Frames(directory)
    assert np.array_equal(frame["image"], decode_image(file, channels))


def test_jpeg_is_used_on_request_and_never_for_depth(directory):
    photo = picture(16, 16)
    depth = np.full((1, 4, 4, 1), 60000, np.uint16)
    steps = {"image": np.asarray(photo)[None], "depth": depth}
    report = write_episodes([{"steps": steps}], directory, images=list(steps), jpeg_quality=90)
    stored = decode_example(next(read_records(report["files"])))
    ours = Image.open(io.BytesIO(stored["steps/image"][0]))
    pillows = Image.open(io.BytesIO(encoded(photo, quality=90)))
    assert (ours.format, ours.quantization) == ("JPEG", pillows.quantization)
    assert np.abs(np.asarray(ours, int) - np.asarray(pillows)).mean() < 2
    assert np.array_equal(decode_image(stored["steps/depth"][0], 1, dtype="uint16"), depth[0])


def test_an_episode_is_let_go_and_may_be_reused_once_the_next_is_asked_for(directory):
    pixels = np.zeros((30, 32, 32, 3), np.uint8)
    references = []

    def episodes():
        for number in range(5):
            assert sum(reference() is not None for reference in references) <= 1
            pixels[:] = number
            action = np.zeros(30)
            references.append(weakref.ref(action))
            yield {"steps": {"image": pixels, "action": action}}

    write_episodes(episodes(), directory, images=["image"], num_threads=4)
    frames = Frames(directory, shuffle=False)
    assert [int(frame["image"].max()) for frame in frames] == np.repeat(range(5), 30).tolist()


def test_episodes_without_steps_are_kept(directory):
    write_episodes([acting(), acting(1, 2), {"steps": []}], directory)
    assert [len(read["steps"]) for read in whole_episodes(directory)] == [0, 2, 0]


def test_a_second_call_adds_a_split_and_overwrite_replaces_one(directory):
    write_episodes([acting(1), acting(2)], directory, max_shard_bytes=1)
    write_episodes([acting(3)], directory, split="val")
    before = contents(directory)
    with pytest.raises(
        ValueError, match=r"has a split 'train' already\. Replace it with overwrite"
    ):
        write_episodes([acting(4)], directory)
    with pytest.raises(ValueError, match="is matched by the input"):
        write_episodes(whole_episodes(directory), directory, overwrite=True)
    message = "'steps/x' is int64 of the shape .* in the episodes, and absent in the split 'val'"
    with pytest.raises(ValueError, match=message):
        write_episodes([acting(4, x=[1])], directory, overwrite=True)
    assert contents(directory) == before

    write_episodes([acting(4)], directory, overwrite=True)
    assert (actions(directory), actions(directory, "val")) == ([4], [3])
    assert len(contents(directory)) == 4


def test_the_only_split_may_change_its_features(directory):
    write_episodes([acting(1)], directory)
    write_episodes([acting([1, 2])], directory, overwrite=True)
    assert actions(directory) == [[1, 2]]


def test_a_run_that_stops_while_publishing_leaves_no_wrong_split(directory, monkeypatch):
    place = staging.OutputSet._place
    outcomes = []
    for num_moves in range(5):
        write_episodes([acting(1), acting(2)], directory, max_shard_bytes=1, overwrite=True)
        write_episodes([acting(3)], directory, split="val", overwrite=True)
        moves_left = iter(range(num_moves))

        def place_some(output, moves, moves_left=moves_left):
            for move in moves:
                if next(moves_left, None) is None:
                    raise KeyboardInterrupt
                place(output, [move])

        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            patch.setattr(staging.OutputSet, "_place", place_some)
            write_episodes([acting(4), acting(5)], directory, max_shard_bytes=1, overwrite=True)
        assert actions(directory, "val") == [3]
        try:
            outcomes.append(actions(directory))
        except TFBridgeError:
            outcomes.append("refused")
    assert outcomes == [[1, 2], "refused", "refused", "refused", [4, 5]]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (
            acting(1, x=[1]),
            r"'steps/x' is int64 of the shape \(\) in episode 2, and absent in episode 0",
        ),
        ({"steps": {"x": [1]}}, "'steps/action' is absent in episode 2, and float32 .* episode 0"),
        (
            {"steps": {"action": [1.0]}},
            "float64 of the shape .* episode 2, and float32 .* episode 0",
        ),
        (acting([1, 2]), r"shape \(2,\) in episode 2, and float32 of the shape \(\) in episode 0"),
        ({**acting(1), "id": "a"}, "'id' is text in episode 2, and absent in episode 0"),
        (acting(1, 2, x=[1]), "episode 2: 'steps/x' has 1 steps, and 'steps/action' has 2"),
        ({"action": [1]}, r"episode 2: expected a dict with .steps., found the keys \['action'\]"),
        ({"steps": [{"a": 1}, {"b": 1}]}, "only one of steps 0 and 1 has 'steps/a'"),
        ({"steps": {"a": 1}}, "has a value for each step"),
        ({"steps": {"a/b": [1], "a": {"b": [1]}}}, "two values have the key 'steps/a/b'"),
        ({"steps": {0: [1]}}, "expected a name for each key, found steps/0"),
        (acting(1, 2, x=[[1], [1, 2]]), r"'steps/x': its value 1 is int64 of the shape \(2,\)"),
        (acting(1, 2, x=[2**53 + 1, 0.5]), "'steps/x': float64 would change one of its numbers"),
        (acting(1, x=[None]), "'steps/x': expected numbers of one shape or texts, found None"),
        (acting(1, x=np.ma.masked_all(1)), "no masked values"),
        (acting(1, x=np.ones(1, complex)), "RLDS has no complex128"),
        (acting(1, x=torch.ones(1).bfloat16()), "NumPy has no bfloat16. Cast it to float32"),
        (acting(1, x=np.ones((1, 0))), "empty shape"),
    ],
)
def test_a_wrong_episode_is_named_and_nothing_changes(directory, second, message):
    write_episodes([acting(0)], directory)
    before = contents(directory)
    with pytest.raises(TFBridgeError, match=message):
        write_episodes([acting(1), acting(2), second], directory, overwrite=True)
    assert contents(directory) == before


JPEG = encoded(picture(8, 8))


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (np.zeros((2, 3, 8, 8), np.uint8), r"image 0: expected uint8 .* shape \(3, 8, 8\)"),
        (np.zeros((2, 8, 8, 3), np.float32), "image 0: expected uint8 .* found float32"),
        (["a.jpg"], "pathlib.Path, found 'a.jpg'"),
        ([JPEG, b""], "image 1: expected a whole JPEG or PNG, found 0 bytes"),
        ([JPEG, JPEG[:30]], "image 1: expected a whole JPEG"),
        ([encoded(picture(8, 8), "GIF")], "found GIF"),
        ([JPEG, encoded(picture(8, 9))], r"image 1: it is uint8 of the shape \(8, 9, 3\)"),
        ([Image.new("F", (8, 8))], "found float32"),
    ],
)
def test_wrong_images(tmp_path, directory, images, message):
    with pytest.raises(TFBridgeError, match=f"episode 0: 'steps/image': .*{message}"):
        write_episodes([{"steps": {"image": images}}], directory, images=["image"])
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    ("episodes", "options", "message"),
    [
        (acting(1), {}, "Put a single episode in a list"),
        ([], {}, "the 0 episodes hold no steps"),
        (
            [acting(1)],
            {"images": ["camera"]},
            r"images names 'camera', and the keys are \['steps/a",
        ),
        ([acting(1)], {"split": "train[:5]"}, "split must be a name"),
        ([acting(1)], {"split": "all"}, "split must be a name"),
        ([acting(1)], {"jpeg_quality": 101}, "at most 100"),
        ([{"steps": {"a": [1], "a/b": [1]}}], {}, "'steps/a/b' clashes"),
    ],
)
def test_wrong_arguments(tmp_path, directory, episodes, options, message):
    with pytest.raises(TFBridgeError, match=message):
        write_episodes(episodes, directory, **options)
    assert contents(tmp_path) == {}


def test_an_episode_too_large_for_a_record_is_refused(directory, limits):
    limits(record_bytes=1000)
    with pytest.raises(TFBridgeError, match=r"episode 1: it takes [\d,]+ bytes.*jpeg_quality"):
        write_episodes([acting(1), acting(*range(300))], directory)


def test_it_needs_no_heavy_library(directory):
    code = """
        import sys, numpy, tfbridge
        steps = {"image": numpy.zeros((2, 4, 4, 3), "uint8")}
        tfbridge.write_episodes([{"steps": steps}], sys.argv[1], images=["image"])
        print({"torch", "numba", "tensorflow", "google.protobuf"} & set(sys.modules))
    """
    assert run_code(code, directory).stdout == "set()\n"
