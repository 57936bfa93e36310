"""Compare `Frames` with frames cut from pickled episodes, where TensorFlow cannot be imported."""

import pickle
import sys
from pathlib import Path

sys.modules["tensorflow"] = sys.modules["tensorflow_datasets"] = None

import numpy as np  # noqa: E402

from tfbridge import Frames  # noqa: E402

directory, backend = sys.argv[1], sys.argv[3]
splits = pickle.loads(Path(sys.argv[2]).read_bytes())
windows = {
    **dict.fromkeys(["observation/image", "observation/depth", "language", "tags"], (-2, 0)),
    **dict.fromkeys(["action", "observation/wrist", "observation/counts"], range(3)),
    "observation/state": [[-1, 0], [0, 1]],
}


def same(found, expected):
    if isinstance(expected, bytes) or expected.dtype == object:
        return found == (expected if isinstance(expected, bytes) else expected.tolist())
    found = found.numpy()
    return found.dtype == expected.dtype and np.array_equal(found, expected)


def cut(episodes):
    for number, steps in enumerate(episodes):
        for at, step in enumerate(steps):
            frame = {**step, "episode_index": np.int64(number), "frame_index": np.int64(at)}
            for key, offsets in windows.items():
                wanted = at + np.array(offsets)
                column = [step[key] for step in steps]
                column = np.array(column, object if isinstance(column[0], bytes) else None)
                frame[key] = column[wanted.clip(0, len(steps) - 1)]
                frame[f"{key}_is_pad"] = (wanted < 0) | (wanted >= len(steps))
            yield frame


compared = 0
for split, episodes in splits.items():
    expected = list(cut(episodes))
    for episode in None, lambda whole: whole:
        options = {"windows": windows, "episode": episode, "backend": backend, "shuffle": False}
        singles = list(Frames(directory, split=split, **options))
        batches = Frames(directory, split=split, batch_size=5, **options)
        rows = [{k: b[k][n] for k in b} for b in batches for n in range(len(b["action"]))]
        for frames in singles, rows:
            assert len(frames) == len(expected)
            for found, frame in zip(frames, expected):
                assert found.keys() == frame.keys()
                for key, value in frame.items():
                    assert same(found[key], value), (split, key, found[key], value)
                compared += 1
print(compared)
