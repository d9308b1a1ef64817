"""``omep explain --html``: one page that needs no other file, and runs no script."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources

import jinja2

from omep._version import __version__
from omep.analysis.explanation import Block, Explanation, Outline, region_label
from omep.analysis.timing import format_time
from omep.native.cpu import describe_host
from omep.report import counted, identical_regions, op_counts

_MOST_BARS, _MOST_ROWS, _MOST_CELLS = 9, 200, 640
_BOX_WIDTH, _LANE_GAP, _ROW_GAP, _HEADING, _CELL, _CELLS_A_ROW = 464, 120, 10, 46, 11, 40


@dataclass(frozen=True)
class _Box:
    block: Block
    x: int
    y: int
    height: int


def _boxes(outline: Outline) -> list[_Box]:
    """Regions in the left lane and ORT's nodes in the right, each starting below the last."""
    boxes: list[_Box] = []
    free = {True: 1, False: 1}
    for block in outline.blocks:
        rows = math.ceil(min(len(block.nodes), _MOST_CELLS) / _CELLS_A_ROW)
        height = _HEADING + rows * _CELL + 10
        y = max(free[block.compiled], boxes[-1].y + _HEADING * 3 // 4 if boxes else 0)
        boxes.append(_Box(block, 1 if block.compiled else _BOX_WIDTH + _LANE_GAP, y, height))
        free[block.compiled] = y + height + _ROW_GAP
    return boxes


def _curve(source: _Box, target: _Box) -> str:
    """Through the gap between the lanes, from the foot of one box to the head of the other."""
    x1, x2 = (box.x + _BOX_WIDTH * box.block.compiled for box in (source, target))
    y1, y2 = source.y + source.height - 14, target.y + 16
    middle = _BOX_WIDTH + _LANE_GAP // 2
    return f"M{x1} {y1}C{middle} {y1} {middle} {y2} {x2} {y2}"


def _bars(times: Mapping[str, float]) -> list[tuple[str, float]]:
    bars = list(times.items())
    if len(bars) <= _MOST_BARS:
        return bars
    rest = bars[_MOST_BARS - 1 :]
    return [*bars[: _MOST_BARS - 1], (f"{len(rest)} others", sum(seconds for _, seconds in rest))]


def _folded_times(explanation: Explanation) -> dict[str, float]:
    """omep's times, with identical regions as one entry under the first one's number."""
    times, regions = dict(explanation.omep_times), explanation.report.regions
    for first, *others in identical_regions(regions):
        if others:
            labels = (region_label(number, regions[number]) for number in (first, *others))
            seconds = sum(times.pop(label, 0) for label in labels)
            times[f"region {first} and {len(others)} alike"] = seconds
    return dict(sorted(times.items(), key=lambda item: -item[1]))


def render_page(title: str, inputs: str, explanation: Explanation) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(time=format_time, counted=counted, op_counts=op_counts)
    source = resources.files("omep.analysis").joinpath("page.html").read_text(encoding="utf-8")
    bars = _bars(explanation.ort_times), _bars(_folded_times(explanation))
    drawings = []
    for outline in explanation.outlines:
        boxes = _boxes(outline)
        curves = [(_curve(boxes[a], boxes[b]), count) for (a, b), count in outline.edges.items()]
        height = max(box.y + box.height for box in boxes) + 2
        drawings.append(
            {"outputs": outline.outputs, "boxes": boxes, "curves": curves, "height": height}
        )
    regions = explanation.report.regions
    return environment.from_string(source).render(
        title=title,
        inputs=inputs,
        host=describe_host(),
        version=__version__,
        report=explanation.report,
        misses=list(dict.fromkeys(region.miss_reason for region in regions if region.miss_reason)),
        region_numbers={region.nodes: number for number, region in enumerate(regions)},
        ort_total=sum(explanation.ort_times.values()),
        omep_total=sum(explanation.omep_times.values()),
        omep_times=explanation.omep_times,
        bars=bars,
        longest=max((seconds for side in bars for _, seconds in side), default=0) or 1,
        drawings=drawings,
        left=explanation.left_on_ort,
        most_rows=_MOST_ROWS,
        most_cells=_MOST_CELLS,
        box_width=_BOX_WIDTH,
        width=2 * _BOX_WIDTH + _LANE_GAP + 2,
        heading=_HEADING,
        cell=_CELL,
        cells_a_row=_CELLS_A_ROW,
    )
