"""Giving a column for each group of keys, from a parser that gives one for each key."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tfbridge.backends.protocols import Column, KeyGroup, ParseGroups
from tfbridge.example.specs import Spec
from tfbridge.records.format.payloads import Payloads

Parse = Callable[[Payloads, Mapping[str, Spec], bool], dict[str, Column]]


def prepare_with(parse: Parse, groups: Sequence[KeyGroup], all_keys: bool) -> ParseGroups:
    """Do what `Parser.prepare` does, by joining the columns that `parse` gives."""
    specs = {key: spec for group in groups for key, spec in group.items()}
    groups_to_join = [list(group) for group in groups if len(group) > 1]

    def parse_groups(frames: Payloads) -> dict[str, Column]:
        columns = parse(frames, specs, all_keys)
        for keys in groups_to_join:
            columns[keys[0]] = _join([columns.pop(key) for key in keys])
        return columns

    return parse_groups


def _join(columns: list[Column]) -> Column:
    return Column(
        columns[0].dtype,
        np.concatenate([column.values for column in columns]),
        np.concatenate([column.lengths for column in columns]),
        np.concatenate([column.present for column in columns]),
    )
