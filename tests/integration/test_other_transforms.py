"""open_clip's transforms run as kernels, and Hugging Face's processors have stock equivalents."""

import open_clip
import pytest
import torch
import transformers
from support import encoded, picture
from torchvision.transforms import v2
from transforming import assert_close, opened, ours, stored, theirs

from tfbridge import Images

IMAGES = [encoded(picture(*size)) for size in [(300, 420), (411, 260), (64, 64), (2, 500)]]


@pytest.mark.parametrize("mode", ["shortest", "longest", "squash"])
@pytest.mark.parametrize("size", [56, (40, 72)])
def test_open_clips_evaluation_is_exact(tmp_path, mode, size):
    transform = open_clip.image_transform(size, False, resize_mode=mode, fill_color=9)
    assert_close(ours(stored(tmp_path, IMAGES), transform), theirs(IMAGES, transform))


def test_open_clips_training(tmp_path):
    path = stored(tmp_path, IMAGES[2:3] * 200)
    jitter = {"color_jitter": (0, 0, (0.5, 0.5), 0), "color_jitter_prob": 1, "scale": (1, 1)}
    transform = open_clip.image_transform(64, True, aug_cfg={**jitter, "gray_scale_prob": 0.25})
    found = [image.numpy().tobytes() for image in ours(path, transform)]
    expected = [image.numpy().tobytes() for image in theirs(IMAGES[2:3] * 200, transform)]
    assert set(found) <= set(expected)
    assert 30 < sorted(map(found.count, set(found)))[-2] < 70  # The grey ones.


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("Bit", "Blip", "CLIP", "ConvNext", "DeiT", "Siglip", "ViT")),
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("ViT", {"do_normalize": False, "size": {"height": 30, "width": 50}}),
    ],
)
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_the_warning_shows_steps_that_equal_a_processor(tmp_path, name, options, is_wrapped):
    processor = getattr(transformers, f"{name}ImageProcessor")(**options)

    def wrapper(image):
        return processor(image, return_tensors="pt")["pixel_values"][0]

    with pytest.warns(UserWarning, match="These steps do what") as caught:
        Images(wrapper if is_wrapped else processor)
    steps = eval(str(caught[0].message).partition("as kernels: ")[2], {"v2": v2, "torch": torch})
    # With these sizes, both centre a crop alike. The processors resize tensors, not as Pillow does.
    images = [encoded(picture(*size)) for size in [(448, 672), (300, 300)]]
    expected = [wrapper(opened(data)) for data in images]
    assert_close(ours(stored(tmp_path, images), steps), expected, tolerance=0.04, share=1)


def test_a_processor_that_does_more_gets_no_steps():
    with pytest.warns(UserWarning, match="docs/images.md shows how to write a Detr"):
        Images(transformers.DetrImageProcessor())
