"""Resizing, augmenting, transforming and caching the images of frames."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from prepared import features_dict, image, node
from robots import FRONT, STEP, WRIST, columns, flip_bit, in_order, one_batch, rlds, stored_image
from support import encoded, jpeg_kinds, picture, plain
from torchvision import transforms as t
from torchvision.transforms import v2

from tfbridge import CorruptRecordError, FeatureError, Frames, Images, Mix, decode_image
from tfbridge.backends.selection import Backend
from tfbridge.images.resizing.loading import load_lanczos


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return rlds(tmp_path_factory.mktemp("rlds"))


@settings(max_examples=60)
@given(st.tuples(*[st.integers(1, 70)] * 4), st.sampled_from([3, 4]))
def test_the_kernel_equals_the_reference(sides, channels):
    rgba = np.random.default_rng(sides).integers(0, 256, (*sides[:2], 4), np.uint8)
    outs = np.full((2, 3, *sides[2:], channels), 7, np.uint8)
    for backend, out in zip(["python", "numba"], outs):
        load_lanczos(Backend(backend))(rgba, out[1])
    assert np.array_equal(outs[0, ..., :3], outs[1, ..., :3]) and (outs[:, ::2] == 7).all()


@pytest.mark.parametrize(
    ("resize", "front", "wrist"),
    [(5, (5, 5), (5, 5)), ((5, 9), (5, 9), (5, 9)), ({WRIST: [3, 20]}, (12, 16), (3, 20))],
)
def test_resize_is_a_side_a_pair_or_a_dict(data, resize, front, wrist):
    batch = one_batch(data, resize=resize)
    assert (batch[FRONT].shape, batch[WRIST].shape) == ((20, *front, 3), (20, *wrist, 3))
    assert batch[FRONT].dtype == torch.uint8 and batch[FRONT].is_contiguous()


def test_every_kind_of_image_has_tensorflows_pixels_twice_running(tmp_path):
    kinds = [list(jpeg_kinds(picture(12, 16, seed)).values()) for seed in (0, 1)]
    images = [data for pair in zip(*kinds) for data in pair]
    images += [encoded(picture(12, 16).convert(mode), "PNG") for mode in ("RGB", "RGBA", "L", "P")]
    rlds(tmp_path, [[len(images)]], change=lambda record, _: {**record, f"steps/{FRONT}": images})
    assert plain(one_batch(tmp_path)[FRONT]) == [decode_image(data).tolist() for data in images]


def test_maps_of_labels_are_not_resized(tmp_path):
    def change(record, _):
        mask = encoded(Image.new("L", (8, 8), 2), "PNG")
        return {**record, "steps/mask": np.array([mask] * len(record["steps/id"]), object)}

    mask = node("LabeledImage", "image", shape=[8, 8, 1], label={"numClasses": 3})
    rlds(tmp_path, step={**STEP, "mask": mask}, change=change)
    assert one_batch(tmp_path, resize=4)["mask"].shape == (20, 8, 8, 1)
    with pytest.raises(ValueError, match="'mask', which is a map of labels"):
        Frames(tmp_path, resize={"mask": 4})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resize": {"action": 4}}, "resize cannot take the key 'action'"),
        ({"augment": {"words": t.CenterCrop(2)}}, "augment cannot take the key 'words'"),
        ({"resize": 4, "features": ["id"]}, "resize is for images"),
        ({"transform": Images(t.CenterCrop(2))}, "goes in augment="),
    ],
)
def test_only_images_are_resized_and_augmented(data, options, message):
    with pytest.raises(ValueError, match=message):
        Frames(data, **options)


def inverted(image):
    return image.point(lambda level: 255 - level)


FLOATS = t.Compose([t.Resize(5), t.ToTensor(), t.Normalize([0.4] * 3, [0.2] * 3)])


@pytest.mark.filterwarnings("ignore:augment runs")
@pytest.mark.parametrize("resize", [None, (10, 14)])
@pytest.mark.parametrize(
    "transform",
    [
        t.Compose([t.CenterCrop(7), t.RandomVerticalFlip(1.0)]),
        t.Grayscale(),
        FLOATS,
        t.PILToTensor(),
        v2.Compose([v2.PILToTensor(), v2.ConvertImageDtype(torch.bfloat16)]),
        t.Compose([t.CenterCrop(6), inverted]),
        t.Compose([inverted, t.ToTensor()]),
        t.Compose([t.ToTensor(), torch.sqrt]),
    ],
)
def test_augment_gives_what_the_transform_gives_for_the_resized_image(
    data, backend, resize, transform
):
    options = {"windows": {FRONT: [[-1, 0]]}, "resize": resize, "backend": backend}
    found = one_batch(data, augment={FRONT: transform}, **options)
    resized = one_batch(data, **options)
    for pixels, stored in zip(found[FRONT].flatten(0, 2), resized[FRONT].flatten(0, 2)):
        expected = transform(Image.fromarray(stored.numpy()))
        if isinstance(expected, Image.Image):
            expected = torch.from_numpy(np.atleast_3d(np.array(expected)))
        assert pixels.dtype == expected.dtype and torch.equal(pixels, expected)
    assert torch.equal(found[WRIST], resized[WRIST])


def shifted(image):
    return image.point(lambda level, by=random.randrange(200): min(level + by, 255))  # noqa: B008


@pytest.mark.filterwarnings("ignore:augment runs")
@pytest.mark.parametrize(
    "transform",
    [
        t.Compose([t.RandomResizedCrop(6), t.ColorJitter(0.9, 0.9)]),
        shifted,
        t.RandomChoice([t.Resize(n) for n in range(3, 30)]),
    ],
)
def test_a_window_and_its_goal_share_their_draws_and_cameras_do_not(data, transform):
    def still(steps):
        return steps["front"][np.zeros(len(steps["id"]), int)]

    options = {"windows": {"a": [-1, 0, 1]}, "goal": ["a"], "augment": transform}
    frames = in_order(data, split="train[3:4]", episode=columns(a=still, b=still), **options)
    first = plain(list(frames))
    assert all(frame["a"] == [frame["goal/a"]] * 3 for frame in first)
    assert sum(frame["b"] != frame["goal/a"] for frame in first) >= 6
    frames.set_epoch(0)
    assert len({str(frame["b"]) for frame in first}) >= 5 and plain(list(frames)) == first
    frames.set_epoch(1)
    assert plain(list(frames)) != first


def test_a_list_of_transforms_gives_views_and_an_unknown_step_one_warning(data):
    with pytest.warns(UserWarning, match="augment runs inverted") as caught:
        batch = one_batch(data, augment=[t.CenterCrop(4), inverted, FLOATS])
    stored = one_batch(data)[WRIST]
    assert len(caught) == 1 and batch[WRIST][2].shape == (20, 3, 5, 5)
    assert torch.equal(batch[WRIST][0], stored[:, 2:6, 2:6]) and torch.equal(
        batch[WRIST][1], 255 - stored
    )


def test_a_transform_gets_each_frame_seeded(data):
    def transform(frame):
        return frame["id"], frame[FRONT].float().mean(), torch.rand(())

    numbers, means, draws = one_batch(data, transform=transform)
    assert torch.equal(
        means, torch.stack([image.float().mean() for image in one_batch(data)[FRONT]])
    )
    shuffled = {int(n): draw for n, _, draw in Frames(data, transform=transform)}
    assert [shuffled[n] for n in numbers.tolist()] == list(draws) and len(draws.unique()) == 20


@pytest.fixture
def any_size(tmp_path):
    def change(record, number):
        images = [encoded(picture(5 + number + (n == 4002), 9)) for n in record["steps/id"]]
        return {**record, f"steps/{FRONT}": np.array(images, object)}

    step = {**STEP, "observation": features_dict(front=image(-1, -1, 3))}
    return rlds(tmp_path, step=step, change=change)


def test_images_of_any_size_are_a_list_unless_resized(any_size):
    batch = one_batch(any_size, split="train[:4]", windows={FRONT: [-1, 0]})
    assert [window.shape for window in batch[FRONT]] == [
        (2, 5 + n, 9, 3) for n in batch["episode_index"]
    ]
    cropped = one_batch(any_size, split="train[:4]", augment=t.CenterCrop((5, 9)))[FRONT]
    assert cropped.shape == (12, 5, 9, 3) and torch.equal(cropped[0], batch[FRONT][0][1])
    with pytest.raises(FeatureError, match=r"episode 4, step 2: .*one shape throughout a window"):
        one_batch(any_size, windows={FRONT: [-1, 0]})
    assert one_batch(any_size, windows={FRONT: [-1, 0]}, resize=4)[FRONT].shape == (20, 2, 4, 4, 3)


def test_no_images_are_cached_unless_asked(tmp_path):
    frames = in_order(rlds(tmp_path))
    list(frames)
    flip_bit(tmp_path, stored_image(WRIST, 3002))
    assert frames.cached_bytes == 0
    with pytest.raises(CorruptRecordError):
        list(frames)


@pytest.mark.parametrize("cache", ["auto", 1 << 20])
@pytest.mark.parametrize("more", [{}, {"resize": 6}, {"resize": 6, "augment": t.ColorJitter(0.5)}])
def test_a_cache_gives_the_same_frames_without_reading(tmp_path, cache, more):
    options = {"windows": {WRIST: [-1, 0]}, "goal": [FRONT], **more}
    expected = plain(one_batch(rlds(tmp_path), **options))
    frames = in_order(tmp_path, batch_size=20, cache=cache, **options)
    (first,) = frames
    assert plain(first) == expected
    first[WRIST].zero_()
    flip_bit(tmp_path, stored_image(WRIST, 3002))
    frames.set_epoch(0)
    assert plain(list(frames)) == [expected] and frames.cached_bytes > 0


def test_a_small_cache_and_one_of_any_size(any_size):
    for options in {}, {"augment": t.CenterCrop(5)}:
        frames = in_order(any_size, cache=3000, **options)
        assert (
            plain(list(frames)) == plain(list(frames)) == plain(list(in_order(any_size, **options)))
        )
        assert 2000 < frames.cached_bytes <= 3000


def test_caches_of_different_frames_do_not_meet(data):
    changes = [lambda s: s["wrist"], lambda s: s["wrist"][::-1], lambda s: s["wrist"][..., ::-1]]
    options = [
        {"episode": columns(a=change), "resize": side} for change in changes for side in (None, 4)
    ]
    cached = [in_order(data, cache=1 << 20, **chosen) for chosen in options]
    assert plain(list(map(list, cached))) == [
        plain(list(in_order(data, **chosen))) for chosen in options
    ]
    assert Mix(cached[::2], [1, 1, 1]).cached_bytes == sum(
        dataset.cached_bytes for dataset in cached[::2]
    )
