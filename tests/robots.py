"""RLDS directories written by hand, whose every value says which episode and step it is of."""

import os

import numpy as np
from prepared import features_dict, image, node, prepare, sequence, tensor
from support import encoded, picture, write

from tfbridge import Frames

TEXT = node("Text", "text")
STEP = {
    "action": tensor("float32", 2),
    "id": tensor("int64"),
    "words": TEXT,
    "observation": features_dict(front=image(12, 16, 3), wrist=image(8, 8, 3)),
}
FRONT, WRIST = "observation/front", "observation/wrist"
SIZES = {FRONT: (12, 16), WRIST: (8, 8)}
LENGTHS = [[4, 1, 0, 7], [3, 5]]


def step_id(episode, step):
    return 1000 * episode + step


def stored_image(key, number):
    return encoded(picture(*SIZES[key], 2 * number + (key == WRIST)))


def record(episode, length):
    ids = step_id(episode, np.arange(length))
    return {
        "steps/id": ids,
        "steps/action": np.stack([ids, -ids / 2], axis=1).astype(np.float32).ravel(),
        "steps/words": np.array([f"task {episode}".encode()] * length, object),
        **{f"steps/{k}": np.array([stored_image(k, n) for n in ids], object) for k in SIZES},
        "about/name": f"episode {episode}",
    }


def rlds(directory, lengths=LENGTHS, step=STEP, change=lambda stored, _: stored, compression=None):
    """A dataset with these episodes in each shard. `change` gets each record and its number."""
    numbers = iter(range(10**6))

    def next_episode(length):
        number = next(numbers)
        return change(record(number, length), number)

    shards = [list(map(next_episode, shard_lengths)) for shard_lengths in lengths]
    features = {
        "steps": sequence(features_dict(**step), "Dataset"),
        "about": features_dict(name=TEXT),
    }
    prepare(directory, features, {"train": shards})
    for path, records in zip(shards_of(directory), shards if compression else ()):
        write(path, records, compression)
    return directory


def shards_of(directory):
    return sorted(directory.glob("*.tfrecord-*"))


def all_ids(lengths=LENGTHS):
    flat = [length for shard in lengths for length in shard]
    return [step_id(episode, step) for episode, length in enumerate(flat) for step in range(length)]


def in_order(directory, **options):
    return Frames(directory, **{"shuffle": False, **options})


def one_batch(directory, **options):
    (batch,) = in_order(directory, batch_size=1000, **options)
    return batch


def columns(*keys, **more):
    """An episode function that takes these keys, and what `more` makes of the steps."""

    def standardise(episode):
        steps = {**episode["steps"], **episode["steps"].get("observation", {})}
        return {**{k: steps[k] for k in keys}, **{k: make(steps) for k, make in more.items()}}

    return standardise


def flip_bit(directory, data):
    """Damage the one place that holds these bytes, as a disk would: with the file's time kept."""
    (path,) = (shard for shard in shards_of(directory) if data in shard.read_bytes())
    content, status = bytearray(path.read_bytes()), path.stat()
    content[content.index(data) + len(data) - 20] ^= 4
    with open(path, "r+b") as file:
        file.write(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
