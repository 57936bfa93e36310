import numpy as np
import torch
from support import shards, write

from tfbridge import FixedLen, Loader, VarLen, as_numpy


def test_batches_become_arrays(tmp_path):
    path = write(tmp_path / "f", ({"id": n, "v": [0.5] * n, "s": b"x"} for n in range(3)))
    features = {"id": FixedLen((), "int64"), "v": VarLen("float32"), "s": FixedLen((), "bytes")}
    loader = Loader(shards(path, features, batch_size=4, remainder="mask"))
    ((batch, valid),) = as_numpy(loader)
    assert loader.epoch == 1
    assert valid.dtype == np.bool_ and batch["id"][valid].tolist() == [0, 1, 2]
    assert batch["s"] == [b"x"] * 4 and type(batch["v"][2]) is np.ndarray
    padded = batch["v"].padded(3, -1)
    assert padded.dtype == np.float32 and padded[1].tolist() == [0.5, -1, -1]


def test_bfloat16_is_widened():
    (array,) = as_numpy([torch.tensor([1.5], dtype=torch.bfloat16)])
    assert array.dtype == np.float32 and array.tolist() == [1.5]
