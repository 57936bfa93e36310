"""Episodes for `write_episodes`, with every kind of value, and their comparison with frames."""

import numpy as np
from support import encoded, picture

from tfbridge import decode_image

DTYPES = [
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "float32",
    "float64",
]
IMAGES = ["observation/rgb", "observation/grey", "observation/rgba", "observation/depth"]
FILES = ["observation/jpeg", "observation/png"]


def extremes(dtype, shape, rng):
    """Random values that need all of a dtype's bits."""
    if dtype == "bool":
        return rng.random(shape) < 0.5
    if "float" in dtype:
        return rng.normal(size=shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def episode(number, length=None):
    rng = np.random.default_rng(number)
    length = 1 + number % 4 if length is None else length
    photos = [picture(16, 24, 10 * number + step) for step in range(length)]
    observation = {
        "rgb": extremes("uint8", (length, 6, 8, 3), rng),
        "grey": extremes("uint8", (length, 6, 8, 1), rng),
        "rgba": extremes("uint8", (length, 6, 8, 4), rng),
        "depth": extremes("uint16", (length, 6, 8, 1), rng),
        "jpeg": [encoded(photo) for photo in photos],
        "png": [encoded(photo, "PNG") for photo in photos],
    }
    steps = {
        "observation": observation,
        "scalar": {dtype: extremes(dtype, length, rng) for dtype in DTYPES},
        "small": {dtype: extremes(dtype, (length, 2, 3), rng) for dtype in DTYPES},
        "large": {dtype: extremes(dtype, (length, 40, 30), rng) for dtype in DTYPES},
        "instruction": [f"tâche {number}\0"] * length,
        "words": [[b"a", b"\xff"]] * length,
    }
    metadata = {"id": number, "path": f"/{number}", "pose": rng.normal(size=3), "time": 1.7e9 + 0.5}
    return {"steps": steps, "episode_metadata": metadata}


def flat(nested, prefix=""):
    values = {}
    for name, value in nested.items():
        values.update(
            flat(value, f"{prefix}{name}/") if isinstance(value, dict) else {prefix + name: value}
        )
    return values


def expected_steps(episode):
    """The values that a reader must give for each step, by flat key."""
    columns = flat(episode["steps"])
    length = len(columns["instruction"])
    for key in FILES:
        columns[key] = list(map(decode_image, columns[key]))
    columns["instruction"] = [text.encode() for text in columns["instruction"]]
    columns["is_first"] = np.arange(length) == 0
    columns["is_last"] = columns["is_terminal"] = np.arange(length) == length - 1
    return [{key: column[step] for key, column in columns.items()} for step in range(length)]


def assert_same(found, expected):
    """Compare flat dicts, with their dtypes. Old torch widens the unsigned ones that it lacks."""
    import torch

    assert found.keys() == expected.keys()
    for key, value in expected.items():
        if isinstance(value, (bytes, list)):
            assert np.array(found[key], object).tolist() == value, key
            continue
        array = np.asarray(found[key])
        value = np.asarray(value)
        if not hasattr(torch, value.dtype.name):
            array = array.astype(value.dtype)
        assert (array.dtype, array.shape) == (value.dtype, value.shape), key
        assert np.array_equal(array, value), key


def frames_of(dataset):
    extra = "episode_index", "frame_index"
    return [{key: value for key, value in frame.items() if key not in extra} for frame in dataset]
