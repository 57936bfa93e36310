"""The transforms that are compared, by name. Each loader gets the same one, or its nearest."""

from __future__ import annotations

from collections.abc import Callable

SIDE = 224
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)

_CROP_AND_FLIP = {"is_training": True, "color_jitter": None, "interpolation": "bilinear"}
TIMM_OPTIONS: dict[str, dict[str, object]] = {
    "crop-and-flip": _CROP_AND_FLIP,
    "uint8": {**_CROP_AND_FLIP, "use_prefetcher": True},
    "bicubic-evaluation": {"interpolation": "bicubic"},
    "rand-augment": {  # As DeiT and ConvNeXt train.
        "is_training": True,
        "auto_augment": "rand-m9-mstd0.5-inc1",
        "interpolation": "bicubic",
        "re_prob": 0.25,
        "re_mode": "pixel",
    },
}


def make_transform(name: str) -> Callable | list[Callable]:
    """Return the transform of this name, or a list with one for each view."""
    from timm.data import create_transform

    if name == "ten-views":
        return _make_ten_views()
    return create_transform(SIDE, **TIMM_OPTIONS[name])


def _make_ten_views() -> list[Callable]:
    """Return DINO's views, with torchvision's blur and solarising, as DINOv2 writes them."""
    from torchvision import transforms

    bicubic = transforms.InterpolationMode.BICUBIC

    def view(side: int, area: tuple[float, float], blur: float, solarize: bool = False) -> Callable:
        steps = [
            transforms.RandomResizedCrop(side, area, interpolation=bicubic),
            transforms.RandomHorizontalFlip(),
            transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
            transforms.RandomGrayscale(0.2),
            transforms.RandomApply([transforms.GaussianBlur(9)], blur),
        ]
        if solarize:
            steps.append(transforms.RandomSolarize(128, 0.2))
        return transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])

    large = [view(SIDE, (0.4, 1), blur=1), view(SIDE, (0.4, 1), blur=0.1, solarize=True)]
    small = [view(96, (0.05, 0.4), blur=0.5)] * 8
    return large + small
