"""Sizes beyond which data is taken for damaged or hostile, before memory is spent on it."""

from __future__ import annotations

from multiprocessing.context import get_spawning_popen

from tfbridge.errors import ArgumentError, CorruptRecordError, require_int

current = {
    "record_bytes": 2**31,  # Protobuf's own.
    "feature_values": 2**28,
    "image_pixels": 178_956_970,  # Pillow's own.
    "decompressed_bytes": 2**38,
}


def set_limits(**limits: int) -> dict[str, int]:
    """Change limits for this process and its datasets' workers. Returns all, as they were.

    Args:
        record_bytes: of one record, or of a tensor that is compressed inside one.
        feature_values: in one feature of one record.
        image_pixels: height times width.
        decompressed_bytes: of one compressed shard.
    """
    if unknown := limits.keys() - current.keys():
        raise ArgumentError(f"{min(unknown)} is no limit; there are {', '.join(current)}")
    before = dict(current)
    current.update({name: require_int(name, value, 1) for name, value in limits.items()})
    return before


class Carried:
    """Takes the limits along to a process that is spawned with it."""

    def __reduce__(self) -> tuple[object, ...]:
        return _arrived, (dict(current) if get_spawning_popen() else {},)


def _arrived(limits: dict[str, int]) -> Carried:
    current.update(limits)
    return Carried()


class Exceeded(CorruptRecordError):
    """Raised where the file or record is not known, for a caller to name."""


def refusal(name: str, found: object) -> Exceeded:
    return Exceeded(
        f"expected {name.replace('_', ' ')} of at most {current[name]}, found {found}. If the data "
        f"is sound, raise the limit: tfbridge.set_limits({name}=N), or --limit {name}=N."
    )


def require_pixels(height: int, width: int) -> None:
    if height * width > current["image_pixels"]:
        raise refusal("image_pixels", f"{height} x {width}")
