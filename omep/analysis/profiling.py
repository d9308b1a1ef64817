"""Where a run's time goes, from ONNX Runtime's own profiler."""

from __future__ import annotations

import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime

_SUFFIX = "_kernel_time"
_MOST_RUNS = 20


@dataclass(frozen=True)
class ProfiledNode:
    """One node of the optimized graph."""

    name: str
    op_type: str
    provider: str
    #: In one run of the model, less the time of the nodes in its bodies.
    seconds: float
    #: The shapes of its inputs and of its outputs, at each call in one run.
    calls: tuple[tuple[list[list[int]], list[list[int]]], ...]


def profile(
    open_session: Callable[[onnxruntime.SessionOptions], Any],
    feeds: Mapping[str, Any],
    seconds: float = 1.0,
) -> tuple[Any, list[ProfiledNode]]:
    """The session, and its kernels' median times after a first run."""
    with tempfile.TemporaryDirectory(prefix="omep-profile-") as folder:
        settings = onnxruntime.SessionOptions()
        settings.enable_profiling = True
        settings.profile_file_prefix = str(Path(folder, "profile"))
        session = open_session(settings)
        try:
            session.run(None, feeds)
            end = time.perf_counter() + seconds
            for _ in range(_MOST_RUNS):
                session.run(None, feeds)
                if time.perf_counter() > end:
                    break
        finally:
            path = Path(session.end_profiling())
        # The profiler does not escape the control characters of a name.
        events = json.loads(path.read_text("utf-8", errors="replace"), strict=False)
    return session, _kernels(events)


def _kernels(events: list[dict[str, Any]]) -> list[ProfiledNode]:
    runs: list[dict[tuple[str, str, str], list[dict[str, Any]]]] = [defaultdict(list)]
    finished: list[dict[str, Any]] = []
    # An event is written when it ends, so a node comes after the nodes of its bodies.
    for event in events:
        if event["name"] == "model_run":
            runs.append(defaultdict(list))
        elif event["cat"] == "Node" and event["name"].endswith(_SUFFIX):
            facts, event["own"] = event["args"], event["dur"]
            if facts["op_name"] in ("If", "Loop", "Scan"):
                while finished and finished[-1]["ts"] >= event["ts"]:
                    event["own"] -= finished.pop()["dur"]
            finished.append(event)
            key = event["name"].removesuffix(_SUFFIX), facts["op_name"], facts["provider"]
            runs[-1][key].append(event)
    runs = runs[1:-1] or runs[:1]
    return [
        ProfiledNode(
            *key,
            statistics.median(sum(max(e["own"], 0) for e in run.get(key, ())) for run in runs)
            / 1e6,
            tuple((_shapes(call, "input"), _shapes(call, "output")) for call in calls),
        )
        for key, calls in runs[-1].items()
    ]


def _shapes(event: dict[str, Any], side: str) -> list[list[int]]:
    return [shape for one in event["args"].get(f"{side}_type_shape", ()) for shape in one.values()]
