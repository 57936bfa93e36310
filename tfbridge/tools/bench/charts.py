"""Bar charts as SVG or PNG, so that a picture of a benchmark needs no plotting library."""

from __future__ import annotations

import pathlib
from collections.abc import Collection, Mapping, Sequence
from html import escape
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from tfbridge.errors import ArgumentError
from tfbridge.storage.files import Path

_WIDTH, _MARGIN, _ROW, _BAR, _FONT, _LABELS, _VALUES = 760, 16, 24, 16, 14, 250, 90
_INK, _PLAIN, _STRESSED = "#1f2328", "#b6bec7", "#0b6bcb"
_PNG_SCALE = 2


class Panel(NamedTuple):
    title: str
    bars: Mapping[str, float]
    stressed: Collection[str]


class _Text(NamedTuple):
    x: int
    middle: int
    text: str
    is_title: bool = False


class _Bar(NamedTuple):
    x: int
    y: int
    length: int
    colour: str


def checked_chart_path(path: Path) -> pathlib.Path:
    own = pathlib.Path(path).expanduser()
    if own.suffix.lower() not in (".svg", ".png"):
        raise ArgumentError(f"a chart's name must end in .svg or .png, not {own.name!r}")
    return own


def write_chart(panels: Sequence[Panel], path: Path) -> None:
    own, texts, bars, y = checked_chart_path(path), [], [], 0
    for title, values, stressed in panels:
        y += _MARGIN
        texts.append(_Text(_MARGIN, y + _ROW // 2, title, True))
        y += _ROW
        scale = (_WIDTH - _LABELS - _VALUES) / (max(values.values()) or 1)
        for name, value in values.items():
            length, middle = max(round(value * scale), 1), y + _ROW // 2
            colour = _STRESSED if name in stressed else _PLAIN
            bars.append(_Bar(_LABELS, middle - _BAR // 2, length, colour))
            number = f"{value:,.0f}" if value >= 10 else f"{value:.2g}"
            texts += [_Text(_MARGIN, middle, name), _Text(_LABELS + length + 6, middle, number)]
            y += _ROW
    own.parent.mkdir(parents=True, exist_ok=True)
    (_write_svg if own.suffix.lower() == ".svg" else _write_png)(own, y + _MARGIN, texts, bars)


def _write_svg(path: pathlib.Path, height: int, texts: list[_Text], bars: list[_Bar]) -> None:
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif" font-size="{_FONT}" '
        f'fill="{_INK}">',
        f'<rect width="{_WIDTH}" height="{height}" fill="white"/>',
    ]
    for x, y, length, colour in bars:
        lines.append(f'<rect x="{x}" y="{y}" width="{length}" height="{_BAR}" fill="{colour}"/>')
    for x, middle, text, is_title in texts:
        weight = ' font-weight="bold"' if is_title else ""
        lines.append(f'<text x="{x}" y="{middle + _FONT // 3}"{weight}>{escape(text)}</text>')
    path.write_text("\n".join([*lines, "</svg>\n"]), "utf-8")


def _write_png(path: pathlib.Path, height: int, texts: list[_Text], bars: list[_Bar]) -> None:
    image = Image.new("RGB", (_WIDTH * _PNG_SCALE, height * _PNG_SCALE), "white")
    draw = ImageDraw.Draw(image)
    for x, y, length, colour in bars:
        draw.rectangle([_PNG_SCALE * n for n in (x, y, x + length, y + _BAR)], colour)
    for x, middle, text, is_title in texts:
        size = (_FONT + 2 * is_title) * _PNG_SCALE
        place = x * _PNG_SCALE, middle * _PNG_SCALE - size * 0.6
        draw.text(place, text, _INK, ImageFont.load_default(size))
    image.save(path, "PNG")
