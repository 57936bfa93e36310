import re

import pytest
from support import (
    PAGES,
    ROOT,
    encoded,
    image_records,
    last_score,
    picture,
    run,
    torchrun_example,
    write,
)

pytestmark = pytest.mark.slow

SCRIPT = ROOT / "examples" / "train_ddp.py"


def test_the_demo_learns_on_two_ranks():
    correct, seen = last_score(torchrun_example(2, SCRIPT, "--epochs", 2).stdout)
    assert seen == 601  # An odd number, so that filler counted as an image would show.
    assert correct > seen / 2  # Chance is one in six.


def test_own_shards_and_a_torchvision_model_without_torchrun(tmp_path, device):
    records = image_records([encoded(picture(40, 50, seed)) for seed in range(9)])
    write(tmp_path / "train-0", records)
    write(tmp_path / "validation-0", records[:5])
    options = ["--model", "shufflenet_v2_x0_5", "--size", 32, "--batch-size", 4, "--epochs", 1]
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    printed = run(SCRIPT, "--data", tmp_path, *options, env=hidden).stdout
    assert f"1 rank(s) on {device}" in printed
    assert last_score(printed)[1] == 5


@pytest.mark.parametrize(
    "path", [*sorted(SCRIPT.parent.glob("*.py")), *PAGES], ids=lambda p: p.name
)
def test_no_example_or_snippet_pins_or_copies_on_the_training_thread(path):
    code = path.read_text()
    if path.suffix == ".md":
        code = "".join(re.findall(r"^```python\n(.*?)^```", code, re.DOTALL | re.MULTILINE))
    assert not re.findall(r"pin_memory(?!=False)|non_blocking|\.cuda\(\)", code)
