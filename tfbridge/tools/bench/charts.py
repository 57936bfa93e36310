"""Drawing benchmarks as bar charts, in SVG or PNG. It needs matplotlib, which is an extra."""

from __future__ import annotations

import importlib.util
import pathlib
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tfbridge.errors import ArgumentError
from tfbridge.storage.discovery import Path

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BAR_COLOUR = "#b6bec7"
_HIGHLIGHT_COLOUR = "#0b6bcb"
_WIDTH_INCHES = 8
_ROW_INCHES = 0.3
_STYLE = {"svg.fonttype": "none", "text.parse_math": False, "savefig.dpi": 200}  # Text stays text.


class Panel(NamedTuple):
    """One bar chart: a title, each bar's value by its label, and the labels to highlight."""

    title: str
    bars: Mapping[str, float]
    highlighted: Collection[str]


def check_chart_path(path: Path) -> pathlib.Path:
    """Return a chart's path, if it ends in .svg or .png and matplotlib is installed.

    Call it before the work that the chart shows, so that a mistake is found early.
    """
    file = pathlib.Path(path).expanduser()
    if file.suffix.lower() not in (".svg", ".png"):
        raise ArgumentError(f"a chart's name must end in .svg or .png, not {file.name!r}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ArgumentError("a chart needs a package: pip install 'matplotlib>=3.7'")
    return file


def write_chart(panels: Sequence[Panel], path: Path) -> None:
    """Draw the panels one above another, and save them as SVG or PNG, by the path's ending."""
    file = check_chart_path(path)
    from matplotlib import figure, style

    rows_per_panel = [len(panel.bars) + 1 for panel in panels]  # The title takes a row.
    size_inches = (_WIDTH_INCHES, _ROW_INCHES * sum(rows_per_panel))
    with style.context(["default", _STYLE]):
        chart = figure.Figure(size_inches, layout="constrained")
        grid = chart.subplots(len(panels), squeeze=False, height_ratios=rows_per_panel)
        for (axes,), panel in zip(grid, panels):
            _draw_panel(axes, panel)
        file.parent.mkdir(parents=True, exist_ok=True)
        chart.savefig(file)


def _draw_panel(axes: Axes, panel: Panel) -> None:
    labels = list(panel.bars)
    colours = [_HIGHLIGHT_COLOUR if label in panel.highlighted else _BAR_COLOUR for label in labels]
    bars = axes.barh(labels, list(panel.bars.values()), color=colours)
    axes.bar_label(bars, fmt=_format_value, padding=4)
    axes.set_title(panel.title, loc="left", fontweight="bold")
    first_bar_on_top = (len(labels) - 0.5, -0.5)
    axes.set(frame_on=False, xticks=[], xmargin=0.12, ylim=first_bar_on_top)


def _format_value(value: float) -> str:
    if value >= 10:
        return f"{value:,.0f}"
    return f"{value:.2g}"
