import signal
from pathlib import Path

import torch
from support import encoded, image_records, picture, torchrun, write

SCRIPT = Path(__file__).parent / "jobs" / "checkpointing_job.py"


def test_a_job_killed_twice_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    data = write(tmp_path / "f", image_records([encoded(picture(30, 40, n)) for n in range(45)]))
    unbroken, broken = tmp_path / "unbroken.pt", tmp_path / "broken.pt"
    torchrun(2, SCRIPT, data, unbroken, -1)

    # An epoch has 6 steps. One checkpoint is at an epoch's end, and one inside an epoch.
    for fatal_step, saved in (8, (1, 0)), (11, (1, 24)):
        assert (
            torchrun(2, SCRIPT, data, broken, fatal_step, check=False).returncode == -signal.SIGKILL
        )
        state = torch.load(broken)["loader"]
        assert (state["epoch"], state["position"]) == saved
    torchrun(2, SCRIPT, data, broken, -1)

    expected, found = torch.load(unbroken), torch.load(broken)
    assert found["loader"]["epoch"] == 3
    torch.testing.assert_close(found["model"], expected["model"], rtol=0, atol=0)
