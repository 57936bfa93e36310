"""Upgrading an `ImageNet` that was pickled before its state had a version."""

from __future__ import annotations

from typing import Any


def upgrade_state(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the state of version 1, given the attributes that the recipe once had."""
    old = dict(stored)
    if "_format" in old:  # From before `mean` and `std` could be set.
        side, planar, dtype = old.pop("_format").args[:3]
        mean = old.pop("mean")
        std = old.pop("std")
    else:
        side, planar, dtype = old.pop("_form")
        mean = old.pop("_mean")
        std = old.pop("_std")
    if original := old.pop("_original", None):  # This is a TFDSDataset's copy of that recipe.
        mean = original.mean
        std = original.std
    offset = int(old.pop("_label_offset"))
    num_classes = int(old.pop("_num_classes"))
    allows_unlabelled = old.pop("_allows_unlabelled")
    # Such a copy has taken over the dataset's values, which are then no defaults.
    has_offset = old.pop("_is_offset_chosen") or allows_unlabelled
    has_num_classes = old.pop("_is_count_chosen") or num_classes != 1000
    options = {
        "keys": {
            "image": old.pop("_image_key"),
            "label": old.pop("_label_key"),
            "keep": old.pop("_keep", None),
        },
        "image": {
            "side": side,
            "planar": planar,
            "dtype": dtype,
            "channels_last": old.pop("_channels_last"),
        },
        "labels": {
            "offset": offset if has_offset else None,
            "num_classes": num_classes if has_num_classes else None,
            "one_hot": old.pop("_one_hot"),
            "allows_unlabelled": allows_unlabelled,
        },
        "train": old.pop("_train"),
        "short_side": old.pop("_short_side"),
        "box_keys": tuple(old.pop("_box_keys")),
        "on_device": old.pop("_on_device") == "normalize",  # "decode" now runs on the host.
    }
    old.pop("_finishes_on_device")
    old.pop("_host_format", None)
    return {"version": 1, "options": options, "mean": mean, "std": std, "attributes": old}
