"""Both directions between tf.data and PyTorch, and TensorFlow in workers."""

import numpy as np
import pytest
import tensorflow as tf
import torch
from prepared import image, prepare
from support import (
    drained,
    encoded,
    image_records,
    numbered,
    picture,
    plain,
    run_code,
    shards,
    write,
)
from torch.utils.data import DataLoader

import tfbridge
from tfbridge import FixedLen, FromTFData, ImageNet, Loader, Ragged, VarLen, as_tf_dataset

Dataset = tf.data.Dataset


def shares(source, world_size, epoch=0, **options):
    datasets = [
        FromTFData(source, rank=r, world_size=world_size, **options) for r in range(world_size)
    ]
    for dataset in datasets:
        dataset.set_epoch(epoch)
    return list(map(plain, datasets))


@pytest.mark.parametrize(
    ("remainder", "expected"),
    [
        ("repeat", [[0, 3, 6], [1, 4, 7], [2, 5, 6]]),
        ("drop", [[0, 3], [1, 4], [2, 5]]),
        ("uneven", [[0, 3, 6], [1, 4, 7], [2, 5]]),
    ],
)
def test_ranks_divide_a_pipeline_of_unknown_length(remainder, expected):
    assert shares(Dataset.range(20).filter(lambda n: n < 8), 3, remainder=remainder) == expected


def test_ranks_agree_on_a_shuffle_that_has_no_seed():
    def source():
        return Dataset.range(3).shuffle(3).interleave(lambda n: Dataset.range(n, 60, 3).shuffle(20))

    epochs = [shares(source, 3, epoch) for epoch in (0, 1)]
    assert [sorted(np.ravel(epoch)) for epoch in epochs] == [list(range(60))] * 2
    assert epochs[0] != epochs[1] and epochs[1] == shares(source, 3, 1)
    dataset = FromTFData(source)
    first = plain(dataset)
    assert plain(dataset) != first
    dataset.set_epoch(0)
    assert plain(dataset) == first


def test_then_runs_on_the_share_with_its_own_randomness():
    def then(share):
        return share.map(lambda n: (n, tf.random.uniform([]))).batch(2)

    first, second = shares(lambda: Dataset.range(4), 2, then=then)
    assert (first[0][0], second[0][0]) == ([0, 2], [1, 3]) and first[0][1] != second[0][1]


def test_orders_on_which_ranks_could_disagree_are_refused():
    tf.random.set_seed(None)
    numbers = Dataset.range(8)
    unseeded = numbers.shuffle(8, reshuffle_each_iteration=False)
    for source in (
        unseeded,
        lambda: unseeded,
        numbers.shuffle(8, seed=1),
        numbers.flat_map(lambda n: Dataset.range(n).shuffle(8)),
        lambda: numbers.map(abs, num_parallel_calls=2, deterministic=False),
        numbers.interleave(Dataset.range, num_parallel_calls=2, deterministic=False),
    ):
        with pytest.raises(ValueError, match="repeat and miss elements"):
            shares(source, 2)
    assert sorted(shares(unseeded, 1)[0]) == list(range(8))
    fixed = numbers.shuffle(8, seed=1, reshuffle_each_iteration=False)
    assert sorted(np.ravel(shares(fixed, 2))) == list(range(8))


def test_every_kind_of_element():
    element = {
        "text": (tf.constant(b"a\0"), tf.constant([b"b", b""])),
        "ragged": tf.ragged.constant([[[1], []], [[2, 3]]]),
        "sparse": tf.sparse.from_dense([[0, 4]]),
        "half": tf.constant([0.5], tf.bfloat16),
        "steps": Dataset.range(2),
    }
    (found,) = FromTFData(Dataset.from_tensors(element), rank=1, world_size=2)
    assert found.pop("sparse").to_dense().tolist() == [[0, 4]]
    assert isinstance(found["ragged"], Ragged) and found["half"].dtype == torch.bfloat16
    assert plain(found) == {
        "text": [b"a\0", [b"b", b""]],
        "ragged": [[[1], []], [[2, 3]]],
        "half": [0.5],
        "steps": [0, 1],
    }


def test_a_fork_of_a_running_tensorflow_refuses(tmp_path):
    tf.constant(1) + 1
    wrapped = FromTFData(lambda: Dataset.range(4))
    for dataset in wrapped, shards(numbered(tmp_path, 4), backend="tensorflow"):
        with pytest.raises(ValueError, match="already running when this worker was forked"):
            drained(DataLoader(dataset, None, num_workers=1, timeout=60))


@pytest.mark.slow
def test_forked_workers_work_until_it_runs_and_no_gpu_is_visible(tmp_path):
    code = """
        import sys
        import tensorflow as tf
        from support import ids, shards
        from tfbridge import FromTFData
        from torch.utils.data import DataLoader

        dataset = shards(sys.argv[1], backend="tensorflow", batch_size=2, cache="auto")
        print(ids(DataLoader(dataset, None, num_workers=2, timeout=120)))
        wrapped = FromTFData(lambda: tf.data.Dataset.range(10).shuffle(10), rank=0, world_size=1)
        print(sorted(map(int, DataLoader(wrapped, None, num_workers=2, timeout=120))))

        hide = tf.config.set_visible_devices
        tf.config.set_visible_devices = lambda *arguments: print(*arguments, hide(*arguments))
        print(ids(shards(sys.argv[1], backend="tensorflow")), tf.config.get_visible_devices("GPU"))
    """
    lines = run_code(code, numbered(tmp_path, 3)).stdout.splitlines()
    assert lines == ["[0, 1, 2]", str(list(range(10))), "[] GPU None", "[0, 1, 2] []"]


def test_the_backend_decodes_and_resizes_with_tensorflows_ops(tmp_path, monkeypatch):
    results = []

    def spy(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, **k: results.append(name) or real(*a, **k))

    names = "parse_example", "decode_image", "stateless_sample_distorted_bounding_box"
    list(map(spy, (tf.io, tf.io, tf.image, tf.raw_ops), (*names, "ResizeBilinear")))
    path = write(tmp_path / "f", image_records([encoded(picture(30, 40))]))
    list(shards(path, None, transform=ImageNet(train=True), backend="tensorflow"))
    assert results == [*names, "ResizeBilinear"]


@pytest.mark.parametrize("batch_size", [None, 2])
def test_our_stream_as_a_tf_dataset(tmp_path, batch_size):
    records = [{"id": n, "v": list(range(n)), "w": [b"a\0"] * n, "s": b"\0"} for n in range(5)]
    features = {"id": FixedLen((1,), "int64"), "s": FixedLen((), "bytes")}
    features.update(v=VarLen("int64"), w=VarLen("bytes"))
    dataset = shards(write(tmp_path / "f", records), features, batch_size=batch_size)
    stream = as_tf_dataset(dataset)

    def listed(value):
        return value.to_list() if isinstance(value, tf.RaggedTensor) else plain(value.numpy())

    assert [tf.nest.map_structure(listed, element) for element in stream] == plain(dataset)
    assert stream.cardinality() == len(dataset)
    assert stream.element_spec["id"].shape.as_list() == [None] * bool(batch_size) + [1]


def test_keras_trains_on_a_loader_with_a_new_order_each_epoch(tmp_path):
    path = write(tmp_path / "f", image_records([encoded(picture(30, 40))] * 12))
    recipe = ImageNet(train=True, layout="HWC", size=8, dtype="bfloat16")
    options = {"transform": recipe, "batch_size": 4, "shuffle": True, "remainder": "drop"}
    loader = Loader(shards(path, None, **options))
    stream = as_tf_dataset(loader)
    assert stream.element_spec[0] == tf.TensorSpec((4, 8, 8, 3), tf.bfloat16)
    orders = [np.ravel([labels for _, labels in stream]).tolist() for _ in range(2)]
    assert orders[0] != orders[1] and sorted(orders[1]) == list(range(12))
    model = tf.keras.Sequential([tf.keras.layers.Flatten(), tf.keras.layers.Dense(12)])
    model.compile("sgd", tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(stream, epochs=2, verbose=0, shuffle=False)
    assert model.optimizer.iterations == 6


def test_images_of_any_size_pass_singly_but_not_in_batches(tmp_path):
    records = [{"x": encoded(picture(4, width))} for width in (5, 6)]
    directory = prepare(tmp_path / "1.0.0", {"x": image(-1, -1, 3)}, {"train": [records]})
    options = {"shuffle": False, "as_supervised": False}
    stream = as_tf_dataset(tfbridge.TFDSDataset(directory, **options))
    assert [element["x"].shape[1] for element in stream] == [5, 6]
    with pytest.raises(ValueError, match="tensors of different shapes"):
        as_tf_dataset(tfbridge.TFDSDataset(directory, batch_size=2, **options))
