"""Size limits, which reject damaged or hostile data before memory is allocated for it."""

from __future__ import annotations

from multiprocessing.context import get_spawning_popen

from tfbridge.errors import ArgumentError, CorruptRecordError, require_int

current = {
    "record_bytes": 2**31,  # Protobuf's limit.
    "feature_values": 2**28,
    "image_pixels": 178_956_970,  # Pillow's limit.
    "decompressed_bytes": 2**38,
}


def set_limits(**limits: int) -> dict[str, int]:
    """Change size limits for this process and its datasets' workers.

    `limits` are any of the keywords below, each a positive integer. Returns all four limits as they
    were before, so `set_limits(**before)` restores them.

    Args:
        record_bytes: the most bytes in one record, or in a tensor that is compressed inside one.
        feature_values: the most values in one feature of one record.
        image_pixels: the most pixels, height times width, in one image.
        decompressed_bytes: the most bytes that one compressed shard may expand to.
    """
    if unknown := limits.keys() - current.keys():
        raise ArgumentError(f"{min(unknown)} is no limit; there are {', '.join(current)}")
    before = dict(current)
    current.update({name: require_int(name, value, 1) for name, value in limits.items()})
    return before


class LimitsSnapshot:
    """A token that, when pickled for a spawned process, sets the current limits there."""

    def __reduce__(self) -> tuple[object, ...]:
        if get_spawning_popen():
            return _arrived, (dict(current),)
        return _arrived, ({},)  # An ordinary pickle must not change the limits where it is loaded.


def _arrived(limits: dict[str, int]) -> LimitsSnapshot:
    """Set the limits when a `LimitsSnapshot` is unpickled. Stored pickles name this function."""
    current.update(limits)
    return LimitsSnapshot()


class Exceeded(CorruptRecordError):
    """The error for data over a limit. It names no file or record: a caller adds those."""


def exceeded_error(name: str, found: object) -> Exceeded:
    """Return the error that says the limit `name` was exceeded, and how to raise it."""
    return Exceeded(
        f"expected {name.replace('_', ' ')} of at most {current[name]}, found {found}. If the data "
        f"is sound, raise the limit: tfbridge.set_limits({name}=N), or --limit {name}=N."
    )


def require_pixels(height: int, width: int) -> None:
    """Raise `Exceeded` if an image of this size is over the `image_pixels` limit."""
    if height * width > current["image_pixels"]:
        raise exceeded_error("image_pixels", f"{height} x {width}")
