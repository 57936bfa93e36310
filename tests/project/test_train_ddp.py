from support import ROOT, encoded, image_records, last_score, picture, run, torchrun_example, write

SCRIPT = ROOT / "examples" / "train_ddp.py"


def test_the_demo_learns_on_two_ranks():
    correct, seen = last_score(torchrun_example(2, SCRIPT, "--epochs", 2).stdout)
    assert seen == 601  # An odd number, so that filler counted as an image would show.
    assert correct > seen / 2  # Chance is one in six.


def test_own_shards_and_a_torchvision_model_without_torchrun(tmp_path):
    records = image_records([encoded(picture(40, 50, seed)) for seed in range(9)])
    write(tmp_path / "train-0", records)
    write(tmp_path / "validation-0", records[:5])
    options = ["--model", "shufflenet_v2_x0_5", "--size", 32, "--batch-size", 4, "--epochs", 1]
    assert last_score(run(SCRIPT, "--data", tmp_path, *options).stdout)[1] == 5
