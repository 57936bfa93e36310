"""The transforms that are compared, by name. Each loader gets the same one, or its nearest."""

from __future__ import annotations

from typing import Any

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CROP_AND_FLIP = {"is_training": True, "color_jitter": None, "interpolation": "bilinear"}
TIMM_OPTIONS: dict[str, dict[str, Any]] = {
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


def named(name: str) -> Any:
    from timm.data import create_transform

    return ten_views() if name == "ten-views" else create_transform(224, **TIMM_OPTIONS[name])


def ten_views() -> list[Any]:
    """DINO's, with torchvision's blur and solarising, as DINOv2 writes them."""
    from torchvision import transforms as t

    def view(side: int, area: tuple[float, float], blur: float, *last: Any) -> Any:
        return t.Compose(
            [
                t.RandomResizedCrop(side, area, interpolation=t.InterpolationMode.BICUBIC),
                t.RandomHorizontalFlip(),
                t.RandomApply([t.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
                t.RandomGrayscale(0.2),
                t.RandomApply([t.GaussianBlur(9)], blur),
                *last,
                t.ToTensor(),
                t.Normalize(MEAN, STD),
            ]
        )

    second = view(224, (0.4, 1), 0.1, t.RandomSolarize(128, 0.2))
    return [view(224, (0.4, 1), 1), second, *[view(96, (0.05, 0.4), 0.5)] * 8]
