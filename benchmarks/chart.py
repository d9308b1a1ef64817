"""The README's chart: speed over ONNX Runtime, a panel for each thread count."""

import math
from html import escape

from benchmarks.engines import TITLES
from benchmarks.models import GenerationRow, Row
from benchmarks.tables import geometric_mean, in_order
from omep.report import counted

_COLOURS = {"omep": "#1f6feb", "openvino": "#a8b1bb", "llama.cpp": "#e8994a"}
_MEAN = "geometric mean"
_LABELS, _PANEL, _GAP, _TOP, _ROW, _BAR = 270, 290, 50, 84, 34, 12


def _text(x, y, words, style=""):
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def _bar(x, y, width, colour):
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{_BAR}" rx="2" fill="{colour}"/>'


def _ratios(by_row):
    """By title, then by engine: the ratio, and whether the answers were right."""
    onnx, generation = (
        {
            row.title: {e: (one["speedup"]["ratio"], one["right"]) for e, one in result.items()}
            for row, result in in_order(by_row, kind)
        }
        for kind in (Row, GenerationRow)
    )
    means = {engine: geometric_mean(by_row, engine) for engine in _COLOURS}
    line = {engine: (mean, True) for engine, mean in means.items() if mean}
    asked = {row.title: onnx.pop(row.title) for row, _ in in_order(by_row, Row) if row.options}
    return onnx | ({_MEAN: line} if line else {}) | generation | asked


def _panel(left, threads, lines, titles, scale):
    bottom = _TOP + _ROW * len(titles)
    yield _text(left, _TOP - 12, counted(int(threads), "thread"), 'font-weight="600"')
    line = f"M{left + scale:.1f} {_TOP - 4}V{bottom}"
    yield f'<path d="{line}" stroke="#57606a" stroke-dasharray="3 3"/>'
    yield _text(
        left + scale, bottom + 14, "ONNX Runtime = 1", 'text-anchor="middle" font-size="11"'
    )
    halo = 'font-size="11" stroke="#fff" stroke-width="3" paint-order="stroke"'
    for position, title in enumerate(titles):
        for engine, colour in _COLOURS.items():
            if engine in lines.get(title, {}):
                ratio, right = lines[title][engine]
                y = _TOP + position * _ROW + (engine != "omep") * (_BAR + 1)
                yield _bar(left, y, ratio * scale, colour)
                label = f"{ratio:.2f}×{'' if right else ' (answers differ)'}"
                yield _text(left + ratio * scale + 4, y + 10, label, halo)


def chart(results):
    panels = {threads: _ratios(by_row) for threads, by_row in sorted(results["speed"].items())}
    titles = list(max(panels.values(), key=len))
    ratios = [r for lines in panels.values() for line in lines.values() for r, _ in line.values()]
    scale = _PANEL / (math.ceil(2 * max(ratios)) / 2)
    width = _LABELS + max(len(panels), 2) * (_PANEL + _GAP)
    height = _TOP + _ROW * len(titles) + 28
    heading = "Speed over ONNX Runtime (higher is faster)"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="system-ui, sans-serif" font-size="13" fill="#1f2328" role="img">',
        f"<title>{heading}</title>",
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        _text(16, 26, heading, 'font-size="16" font-weight="600"'),
        _text(16, 45, results["setting"]["CPU"], 'font-size="12" fill="#57606a"'),
    ]
    names = TITLES | {"omep": f"omep ({results['setting']['compiler']} compiler)"}
    places = width - 420, width - 205, width - 100
    for x, (engine, colour) in zip(places, _COLOURS.items(), strict=True):
        parts += [_bar(x, 15, _BAR, colour), _text(x + 18, 26, names[engine])]
    for position, title in enumerate(titles):
        weight = 600 if title == _MEAN else 400
        style = f'text-anchor="end" font-weight="{weight}"'
        parts.append(_text(_LABELS - 10, _TOP + position * _ROW + 17, title, style))
    for place, (threads, lines) in enumerate(panels.items()):
        parts += _panel(_LABELS + place * (_PANEL + _GAP), threads, lines, titles, scale)
    return "\n".join([*parts, "</svg>\n"])
