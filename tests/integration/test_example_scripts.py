import re
import sys

import numpy as np
import pytest
import timm
import torch
from support import ROOT, encoded, image_records, last_score, picture, run, torchrun, write

from tfbridge import ImageNet, TFRecordShards

EVALUATE, DETECTION = ROOT / "examples" / "evaluate.py", ROOT / "examples" / "detection.py"


def test_evaluate_counts_the_same_on_1_2_and_3_ranks(tmp_path, shared_data):
    listed = np.load(shared_data / "imagenet" / "eval_expected.npz")
    images = [(shared_data / "imagenet" / "images" / name).read_bytes() for name in listed["names"]]
    records = zip(image_records(images), listed["classes"] + 1)
    path = write(tmp_path / "f", ({**record, "image/class/label": n} for record, n in records))
    scores = {last_score(torchrun(ranks, EVALUATE, path).stdout) for ranks in (1, 2, 3)}
    ((correct, seen),) = scores
    assert seen == 200
    assert correct > 120


def test_evaluate_counts_no_filler(tmp_path):
    records = image_records([encoded(picture(250, 260, seed)) for seed in range(7)])
    recipe = ImageNet(short_side=235)
    ((images, _),) = TFRecordShards(write(tmp_path / "a", records), transform=recipe, batch_size=7)
    with torch.no_grad():
        guesses = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()(images).argmax(1)
    for number, (record, guess) in enumerate(zip(records, guesses.tolist())):
        record["image/class/label"] = (guess if number >= 2 else (guess + 500) % 1000) + 1
    finished = torchrun(2, EVALUATE, write(tmp_path / "b", records), "--batch-size", 3)
    assert last_score(finished.stdout) == (5, 7)


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+),", output)]


def test_detection_learns_on_two_ranks():
    first, *_, last = losses(torchrun(2, DETECTION, "--classes", 6).stdout)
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
    samples = list(TFRecordShards(path, detection.FEATURES, transform=detection.to_sample))
    assert {len(target["boxes"]) for _, target in samples} == {0, 1, 2, 3}
    for image, target in samples:
        is_drawn = image[0] > 0.7
        for left, top, right, bottom in target["boxes"].round().long().tolist():
            assert (image[0, top:bottom, left:right] > 0.7).any()
            is_drawn[max(top - 1, 0) : bottom + 2, max(left - 1, 0) : right + 2] = False
        assert not is_drawn.any()


def test_jax_learns_from_numpy_batches():
    correct, seen = last_score(run(ROOT / "examples" / "train_jax.py").stdout)
    assert seen == 601
    assert correct > 300  # Chance is 100.
