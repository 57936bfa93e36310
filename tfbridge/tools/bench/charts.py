"""Bar charts of benchmarks, as SVG or PNG. They need matplotlib, which is an extra."""

from __future__ import annotations

import importlib.util
import pathlib
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tfbridge.errors import ArgumentError
from tfbridge.storage.discovery import Path

_PLAIN, _STRESSED = "#b6bec7", "#0b6bcb"
_WIDTH_INCHES, _ROW_INCHES = 8, 0.3
_STYLE = {"svg.fonttype": "none", "text.parse_math": False, "savefig.dpi": 200}  # Text stays text.


class Panel(NamedTuple):
    """One bar chart: a title, each bar's value by its label, and the labels to highlight."""

    title: str
    bars: Mapping[str, float]
    stressed: Collection[str]


def checked_chart_path(path: Path) -> pathlib.Path:
    """Return a chart's path, if it ends in .svg or .png and matplotlib is installed.

    Call it before the work that the chart shows, so that a mistake is found early.
    """
    own = pathlib.Path(path).expanduser()
    if own.suffix.lower() not in (".svg", ".png"):
        raise ArgumentError(f"a chart's name must end in .svg or .png, not {own.name!r}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ArgumentError("a chart needs a package: pip install 'matplotlib>=3.7'")
    return own


def write_chart(panels: Sequence[Panel], path: Path) -> None:
    """Draw the panels one above another, and save them as SVG or PNG, by the path's ending."""
    own, rows = checked_chart_path(path), [len(panel.bars) + 1 for panel in panels]
    from matplotlib import figure, style

    with style.context(["default", _STYLE]):
        chart = figure.Figure((_WIDTH_INCHES, _ROW_INCHES * sum(rows)), layout="constrained")
        grid = chart.subplots(len(panels), squeeze=False, height_ratios=rows)
        for (axes,), (title, values, stressed) in zip(grid, panels):
            colours = [_STRESSED if name in stressed else _PLAIN for name in values]
            bars = axes.barh(list(values), list(values.values()), color=colours)
            axes.bar_label(bars, fmt=lambda v: f"{v:,.0f}" if v >= 10 else f"{v:.2g}", padding=4)
            axes.set_title(title, loc="left", fontweight="bold")
            axes.set(frame_on=False, xticks=[], xmargin=0.12, ylim=(len(values) - 0.5, -0.5))
        own.parent.mkdir(parents=True, exist_ok=True)
        chart.savefig(own)
