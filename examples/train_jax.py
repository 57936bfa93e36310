"""Train a small JAX network on NumPy batches.

    python examples/train_jax.py
    python examples/train_jax.py --data DIRECTORY --classes 1000

The directory holds ImageNet-style train-* and validation-*. Without it, the script draws its own.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import drawn_shapes
import jax
import jax.numpy as jnp

from tfbridge import ImageNet, Loader, TFRecordShards, as_numpy

Weights = list[jax.Array]
WIDTHS, SIDE, BATCH_SIZE, RATE = (3, 16, 32, 64), 48, 32, 3e-3


def initial_weights(num_classes: int) -> Weights:
    shapes = [(3, 3, a, b) for a, b in zip(WIDTHS, WIDTHS[1:])] + [(WIDTHS[-1], num_classes)]
    keys = jax.random.split(jax.random.key(0), len(shapes))
    return list(map(jax.nn.initializers.he_normal(), keys, shapes))


def scores(weights: Weights, images: jax.Array) -> jax.Array:
    for kernel in weights[:-1]:
        images = jax.lax.conv_general_dilated(
            images, kernel, (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        images = jax.nn.relu(jax.nn.standardize(images, axis=(1, 2)))
    return images.mean(axis=(1, 2)) @ weights[-1]


def loss(weights: Weights, images: jax.Array, labels: jax.Array) -> jax.Array:
    chances = jax.nn.log_softmax(scores(weights, images))
    return -jnp.take_along_axis(chances, labels[:, None], axis=1).mean()


@jax.jit
def step(
    weights: Weights, momentum: Weights, images: jax.Array, labels: jax.Array
) -> tuple[Weights, Weights]:
    gradients = jax.grad(loss)(weights, images, labels)
    momentum = jax.tree.map(lambda m, g: 0.9 * m + g, momentum, gradients)
    return jax.tree.map(lambda w, m: w - RATE * jnp.sign(m), weights, momentum), momentum


def train(data: Path, num_classes: int, epochs: int) -> None:
    def loader(split: str, remainder: str) -> Loader:
        is_train = split == "train"
        recipe = ImageNet(train=is_train, layout="HWC", size=SIDE, num_classes=num_classes)
        # On several hosts, also pass rank=jax.process_index() and world_size=jax.process_count().
        options = {"batch_size": BATCH_SIZE, "shuffle": is_train, "remainder": remainder}
        return Loader(TFRecordShards(data / f"{split}-*", transform=recipe, **options))

    # Both give full batches only, so nothing is compiled twice.
    training, validation = loader("train", "drop"), loader("validation", "mask")
    weights, predict = initial_weights(num_classes), jax.jit(scores)
    momentum = jax.tree.map(jnp.zeros_like, weights)
    for epoch in range(epochs):
        for images, labels in as_numpy(training):
            weights, momentum = step(weights, momentum, images, labels)
        correct = seen = 0
        for (images, labels), valid in as_numpy(validation):
            correct += int(((predict(weights, images).argmax(axis=1) == labels) & valid).sum())
            seen += int(valid.sum())
        print(f"epoch {epoch}: accuracy {correct / seen:.1%} ({correct} of {seen})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path)
    parser.add_argument("--classes", type=int, default=len(drawn_shapes.SHAPES))
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.data is None:
            drawn_shapes.write_shards(Path(scratch))
        train(options.data or Path(scratch), options.classes, options.epochs)


if __name__ == "__main__":
    main()
