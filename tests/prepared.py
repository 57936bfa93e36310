"""TFDS directories written by hand, so that tests of them need no TensorFlow."""

import json

from support import encoded, picture, write

MODULE = "tensorflow_datasets.core.features.some_module."


def node(kind, key, **content):
    return {"pythonClassName": MODULE + kind, key: content}


def dimensions(*sizes):
    return {"dimensions": list(map(str, sizes))}


def features_dict(**features):
    return node("FeaturesDict", "featuresDict", features=features)


def tensor(dtype, *sizes, **content):
    return node("Tensor", "tensor", dtype=dtype, shape=dimensions(*sizes), **content)


def sequence(feature, kind="Sequence"):
    return node(kind, "sequence", feature=feature, length="-1")


def image(*sizes):
    return node("Image", "image", dtype="uint8", shape=dimensions(*sizes))


PICTURES = {
    "id": tensor("int32"),
    "image": image(6, 8, 3),
    "label": node("ClassLabel", "classLabel", numClasses="3"),
}
PAIR = {"tuple": {"items": [{"featureKey": "image"}, {"featureKey": "label"}]}}


def picture_records(numbers):
    return [{"id": n, "image": encoded(picture(6, 8, n), "PNG"), "label": n % 3} for n in numbers]


def prepare(directory, features=PICTURES, splits=None, **info):
    """`splits` maps each name to a list of shards. By default, ids 0 to 9 and 10 to 12."""
    if splits is None:
        shards = [picture_records(part) for part in (range(4), range(4, 10), range(10, 13))]
        splits, info = {"train": shards[:2], "test": shards[2:]}, {"supervisedKeys": PAIR, **info}
    directory.mkdir(parents=True, exist_ok=True)
    for name, shards in splits.items():
        for number, records in enumerate(shards):
            write(directory / f"toy-{name}.tfrecord-{number:05d}-of-{len(shards):05d}", records)
    listed = [
        {"name": n, "shardLengths": [str(len(s)) for s in shards]} for n, shards in splits.items()
    ]
    info = {"name": "toy", "version": directory.name, "splits": listed, **info}
    (directory / "dataset_info.json").write_text(json.dumps(info))
    if features is not None:
        (directory / "features.json").write_text(json.dumps(features_dict(**features)))
    return directory
