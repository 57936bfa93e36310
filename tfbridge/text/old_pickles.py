"""Upgrading a `Tokens` that was pickled before its state had a version."""

from __future__ import annotations

from typing import Any


def upgrade_state(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the state of version 1, given the attributes that the recipe once had."""
    old = dict(stored)
    arguments = {
        "seq_length": old.pop("_length"),
        "key": old.pop("_key"),
        "pad_id": old.pop("_pad_id"),
        # The oldest pickles lack these options.
        "labels_key": old.pop("_labels_key", None),
        "eos_id": old.pop("_eos_id", None),
        "truncate": old.pop("_truncates", False),
    }
    for learned_from_records in "_float_keys", "_has_positions", "_has_documents":
        old.pop(learned_from_records, None)
    return {"version": 1, "arguments": arguments, "attributes": old}
