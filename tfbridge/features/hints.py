"""Hints for a user who asks for a key that the records do not have."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Collection
from typing import NamedTuple

from tfbridge.errors import CorruptRecordError
from tfbridge.example import decode
from tfbridge.example.wire import Buffer

_MAX_SUGGESTIONS = 5


class StoredKeys(NamedTuple):
    """The keys of some records' features, and of their feature lists."""

    features: set[str]
    lists: set[str]

    @classmethod
    def of(cls, payload: Buffer) -> StoredKeys:
        """Return the keys of one record, as far as it can be read."""
        return cls(_read_keys(payload, decode.FEATURES), _read_keys(payload, decode.FEATURE_LISTS))

    def hint(self, key: str, is_list: bool = False) -> str:
        """Return a sentence about a feature, or with `is_list` a feature list, that is missing."""
        searched = self.lists if is_list else self.features
        if key in searched:
            return "It is stored, but without values."
        if key in self.lists:
            return "It is stored as a feature list: read it with FeatureList."
        if key in self.features:
            return "It is stored as a plain feature: read it with FixedLen or VarLen."
        closest = _closest_keys(key, self.features | self.lists)
        if closest:
            return f"The closest stored keys are {closest}."
        return "No key is stored."


def _read_keys(payload: Buffer, section: int) -> set[str]:
    keys = set()
    with contextlib.suppress(CorruptRecordError):
        for key, _ in decode.entries(payload, (0, len(payload)), section):
            keys.add(decode.key_text(key))
    return keys


def _closest_keys(key: str, stored: Collection[str]) -> list[str]:
    # A key often lacks its prefix, as "label" does for "image/class/label".
    containing = [name for name in stored if key.lower() in name.lower()]
    containing.sort(key=lambda name: (len(name), name))
    similar = difflib.get_close_matches(key, stored, _MAX_SUGGESTIONS, cutoff=0)
    return list(dict.fromkeys(containing + similar))[:_MAX_SUGGESTIONS]
