import math
import re

import numpy as np
import pytest
from support import ROOT, torchrun_example

from tfbridge import write_windows

pytestmark = pytest.mark.slow


def last_validation(*arguments):
    output = torchrun_example(2, ROOT / "examples" / "train_lm.py", *arguments).stdout
    *_, (loss, tokens) = re.findall(r"validation loss (\S+) over (\d+) tokens", output)
    return float(loss), int(tokens)


def test_the_language_model_learns_from_text_and_counts_every_token_once():
    loss, tokens = last_validation("--epochs", 2)
    # Nothing predicts the first token of a document, of 21 tokens, or of a row, of 32.
    assert tokens == sum(1 for place in range(240 * 21) if place % 21 and place % 32)
    # Each word is a coin toss, so less than that would mean that the model sees its labels.
    assert 0.9 * math.log(2) < loss < math.log(62) / 2


def test_it_takes_windows_of_ids_too(tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(5020) % 64)
    write_windows(tmp_path / "ids.npy", tmp_path / "windows", 32)
    options = "--seq-length", 32, "--vocab-size", 64, "--epochs", 1
    _, tokens = last_validation(tmp_path / "windows", tmp_path / "windows", *options)
    assert 5020 - 2 * 157 <= tokens <= 5020 - 157  # The short window may shift the later rows.
