"""What to tell a user who asks for a key that the records do not have."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Collection
from typing import NamedTuple

from tfbridge.errors import CorruptRecordError
from tfbridge.example import decode
from tfbridge.example.wire import Buffer

_MAX_LISTED = 5


class StoredKeys(NamedTuple):
    """The keys of some records' features, and of their feature lists."""

    features: set[str]
    lists: set[str]

    @classmethod
    def of(cls, payload: Buffer) -> StoredKeys:
        """Return the keys of one record, as far as it can be read."""
        keys = cls(set(), set())
        for found, section in zip(keys, (decode.FEATURES, decode.FEATURE_LISTS)):
            with contextlib.suppress(CorruptRecordError):
                entries = decode.entries(payload, (0, len(payload)), section)
                found.update(decode.key_text(key) for key, _ in entries)
        return keys

    def hint(self, key: str, is_list: bool = False) -> str:
        """Return a sentence about a feature, or with `is_list` a feature list, that is missing."""
        if key in (self.lists if is_list else self.features):
            return "It is stored, but without values."
        if key in self.lists:
            return "It is stored as a feature list: read it with FeatureList."
        if key in self.features:
            return "It is stored as a plain feature: read it with FixedLen or VarLen."
        closest = _closest(key, self.features | self.lists)
        return f"The closest stored keys are {closest}." if closest else "No key is stored."


def _closest(key: str, stored: Collection[str]) -> list[str]:
    # A key often lacks its prefix, as "label" does for "image/class/label".
    containing = sorted((name for name in stored if key.lower() in name.lower()), key=_by_length)
    similar = difflib.get_close_matches(key, stored, _MAX_LISTED, cutoff=0)
    return list(dict.fromkeys([*containing, *similar]))[:_MAX_LISTED]


def _by_length(name: str) -> tuple[int, str]:
    return len(name), name
