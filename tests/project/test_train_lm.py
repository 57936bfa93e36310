import math
import re

import pytest
from support import ROOT, torchrun_example

pytestmark = pytest.mark.slow


def test_the_language_model_learns_and_counts_every_token_once():
    output = torchrun_example(2, ROOT / "examples" / "train_lm.py", "--epochs", 2).stdout
    *_, (loss, tokens) = re.findall(r"validation loss (\S+) over (\d+) tokens", output)
    assert int(tokens) == 5020 - 157  # Each of the 157 windows has one token that nothing predicts.
    assert float(loss) < math.log(64) / 2
