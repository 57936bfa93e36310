import csv
import re
import sys

import h5py
import numpy as np
import pytest
import timm
import torch
from support import ROOT, encoded, last_score, picture, run, torchrun_example, write

from tfbridge import FixedLen, Frames, TFRecordShards, read_statistics

EVALUATE, DETECTION = ROOT / "examples" / "evaluate.py", ROOT / "examples" / "detection.py"
EDGE = 12  # Over half the side of a drawn shape.
TRAIN_TIMM = ROOT / "examples" / "train_timm.py"


def timms_predictions(folder):
    """What timm's own dataset and loader make of a folder of images, by file name."""
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    config, dataset = (
        timm.data.resolve_model_data_config(model),
        timm.data.ImageDataset(str(folder)),
    )
    options = {"num_workers": 0, "persistent_workers": False, "device": torch.device("cpu")}
    with torch.no_grad():
        loader = timm.data.create_loader(dataset, batch_size=25, **options, **config)
        guesses = torch.cat([model(images).argmax(1) for images, _ in loader])
    return dict(zip(dataset.filenames(basename=True), guesses.tolist()))


def predictions_in(path):
    with open(path, newline="", encoding="utf-8") as file:
        return [(row["filename"], int(row["prediction"])) for row in csv.DictReader(file)]


def test_evaluate_predicts_what_timms_loader_does_on_1_2_and_3_ranks(tmp_path, shared_data):
    listed, folder = (
        np.load(shared_data / "imagenet" / "eval_expected.npz"),
        shared_data / "imagenet" / "images",
    )
    classes, expected = (
        dict(zip(listed["names"].tolist(), listed["classes"])),
        timms_predictions(folder),
    )
    records = (
        {
            "image/encoded": (folder / name).read_bytes(),
            "image/class/label": n + 1,
            "image/filename": name,
        }
        for name, n in classes.items()
    )
    path, correct = write(tmp_path / "f", records), sum(expected[n] == classes[n] for n in classes)
    assert correct > 120
    for ranks in 1, 2, 3:
        finished = torchrun_example(
            ranks, EVALUATE, path, "--predictions", tmp_path / f"{ranks}.csv"
        )
        assert last_score(finished.stdout) == (correct, 200)
        assert predictions_in(tmp_path / f"{ranks}.csv") == sorted(expected.items())


def test_evaluate_counts_no_filler_and_needs_no_labels(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number in range(7):
        (folder / f'{number}, "é".jpg').write_bytes(encoded(picture(250, 260, number)))
    expected = sorted(timms_predictions(folder).items())
    records = [
        {"image/encoded": (folder / n).read_bytes(), "image/filename": n} for n, _ in expected
    ]
    flags = "--batch-size", 3, "--no-labels", "--predictions", tmp_path / "p.csv"
    torchrun_example(2, EVALUATE, write(tmp_path / "a", records), *flags)
    assert predictions_in(tmp_path / "p.csv") == expected
    for number, (record, (_, guess)) in enumerate(zip(records, expected)):
        record["image/class/label"] = (guess if number >= 2 else (guess + 500) % 1000) + 1
    finished = torchrun_example(2, EVALUATE, write(tmp_path / "b", records), "--batch-size", 3)
    assert last_score(finished.stdout) == (5, 7)


def test_evaluate_writes_each_embedding_once_from_three_ranks(tmp_path):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    photos = {f"{number}.png": picture(250, 260, number) for number in range(7)}
    records = [
        {"image/encoded": encoded(photo, "PNG"), "image/filename": name}
        for name, photo in photos.items()
    ]
    flags = "--batch-size", 2, "--no-labels", "--embeddings", tmp_path / "out/embeddings"
    torchrun_example(3, EVALUATE, write(tmp_path / "a", records), *flags)
    features = {"name": FixedLen((), "bytes"), "embedding": FixedLen(512, "float32")}
    rows = sorted(TFRecordShards(tmp_path / "out", features), key=lambda row: row["name"])
    assert [row["name"].decode() for row in rows] == list(photos)
    with torch.no_grad():
        expected = model(torch.stack(list(map(transform, photos.values()))))
    found = torch.stack([row["embedding"] for row in rows])
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


HDF5_TO_RLDS = ROOT / "examples" / "hdf5_to_rlds.py"


def test_robomimics_demonstrations_become_rlds_in_their_order(tmp_path):
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (12, 3, 8, 8, 3), np.uint8)
    actions = rng.normal(size=(12, 3, 7))
    with h5py.File(tmp_path / "image.hdf5", "w") as file:
        for number in range(12):
            demo = file.create_group(f"data/demo_{number}")
            demo["actions"] = actions[number]
            demo["rewards"] = [0.0, 0.0, 1.0]
            demo["obs/agentview_image"] = images[number]
            demo["obs/robot0_eef_pos"] = actions[number, :, :3]
    run(
        HDF5_TO_RLDS, tmp_path / "image.hdf5", "--output", tmp_path / "lift/1.0.0", "--task", "lift"
    )
    (batch,) = Frames("lift", tmp_path, shuffle=False, batch_size=36)
    assert np.array_equal(batch["observation/agentview_image"], images.reshape(36, 8, 8, 3))
    assert np.array_equal(batch["action"], actions.reshape(36, 7))
    assert batch["language_instruction"] == [b"lift"] * 36


@pytest.mark.parametrize("is_compressed", [False, True])
def test_alohas_episodes_keep_their_colours(tmp_path, is_compressed):
    import cv2

    red = np.full((4, 16, 16, 3), [200, 40, 10], np.uint8)
    stored = red
    if is_compressed:  # As ALOHA's recorder does, with each file padded to one length.
        jpeg = cv2.imencode(".jpg", red[0])[1].ravel()
        stored = np.stack([np.pad(jpeg, (0, 50))] * 4)
    paths = [tmp_path / f"episode_{number}.hdf5" for number in range(2)]
    for path in paths:
        with h5py.File(path, "w") as file:
            file.attrs["compress"] = is_compressed
            file["action"] = file["observations/qpos"] = np.ones((4, 14), np.float32)
            file["observations/images/cam_high"] = stored
    run(HDF5_TO_RLDS, *paths, "--output", tmp_path / "aloha/1.0.0")
    (batch,) = Frames("aloha", tmp_path, batch_size=8)
    assert np.allclose(batch["observation/cam_high"], red[0], atol=3)
    assert batch["observation/qpos"].shape == (8, 14)


STOPPING = """
import sys
sys.path.insert(0, {examples!r})
import train_timm

def save_and_stop(*arguments, save=train_timm.save):
    save(*arguments)
    sys.exit()

train_timm.save = save_and_stop
train_timm.main()
"""


def test_the_deit_recipe_learns_and_resumes_to_the_same_weights(tmp_path):
    flags = "--epochs", 2, "--save-every", 40, "--checkpoint"
    whole = torchrun_example(2, TRAIN_TIMM, *flags, tmp_path / "whole.pt").stdout
    assert last_score(whole)[0] > 150 and last_score(whole)[1] == 601  # Chance is 100.
    (stopping := tmp_path / "stopping.py").write_text(
        STOPPING.format(examples=str(TRAIN_TIMM.parent))
    )
    torchrun_example(2, stopping, *flags, tmp_path / "resumed.pt")
    resumed = torchrun_example(2, TRAIN_TIMM, *flags, tmp_path / "resumed.pt").stdout
    assert "resuming at epoch 1, step 40" in resumed and last_score(resumed) == last_score(whole)
    models = (torch.load(tmp_path / name)["model"] for name in ("whole.pt", "resumed.pt"))
    torch.testing.assert_close(*models, rtol=0, atol=0)


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+),", output)]


def test_detection_learns_on_two_ranks():
    first, *_, last = losses(torchrun_example(2, DETECTION, "--classes", 6).stdout)
    assert last < first


def test_detection_reads_another_tools_records(shared_data):
    files = sorted((shared_data / "public" / "datumaro" / "tf_detection_api").glob("*.tfrecord"))
    (loss,) = losses(run(DETECTION, *files, "--epochs", 1, "--batch-size", 2).stdout)
    assert np.isfinite(loss)


@pytest.fixture
def detection(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    yield __import__("detection")
    del sys.modules["detection"]


def test_detection_boxes_follow_their_objects(tmp_path, detection):
    path = detection.write_drawn_records(tmp_path)
    samples = list(TFRecordShards(path, transform=detection.RECIPE))
    assert {len(target["boxes"]) for _, target in samples} == {0, 1, 2, 3}
    for image, target in samples:
        is_drawn = image[0] > 0.7
        # An object whose centre the crop has cut off loses its box, and may show at an edge.
        is_drawn &= torch.nn.functional.pad(
            torch.ones_like(is_drawn[EDGE:-EDGE, EDGE:-EDGE]), [EDGE] * 4
        )
        for left, top, right, bottom in target["boxes"].round().long().tolist():
            assert (image[0, top:bottom, left:right] > 0.7).any()
            is_drawn[max(top - 1, 0) : bottom + 2, max(left - 1, 0) : right + 2] = False
        assert not is_drawn.any()


def test_jax_learns_from_numpy_batches():
    correct, seen = last_score(run(ROOT / "examples" / "train_jax.py").stdout)
    assert seen == 601
    assert correct > 300  # Chance is 100.


def test_train_policy_learns_and_resumes_on_other_ranks(tmp_path):
    def losses(ranks, output, steps):
        script, flags = ROOT / "examples" / "train_policy.py", ["--save-every", 5, "--steps", steps]
        printed = torchrun_example(ranks, script, "--output", tmp_path / output, *flags).stdout
        return {int(n): float(loss) for n, loss in re.findall(r"step (\d+): loss (.*)", printed)}

    whole = losses(2, "whole", 120)
    assert whole[120] < whole[5] / 2
    first, rest = losses(2, "parts", 10), losses(3, "parts", 25)  # An epoch has 18 steps.
    assert (list(first), list(rest)) == ([5, 10], [15, 20, 25])
    assert {**first, **rest} == pytest.approx({n: whole[n] for n in range(5, 30, 5)}, abs=2e-3)
    saved = read_statistics(tmp_path / "parts" / "dataset_statistics.json", "bridge_dataset")
    assert saved["action"]["mask"].tolist() == [True] * 6 + [False]
