"""What the processes under ``omep run`` tell it of their sessions: one line of JSON each."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from omep.report import Report, counted

VARIABLE = "_OMEP_ACCOUNT"


@dataclass(frozen=True)
class SessionAccount:
    model: str
    nodes: int
    compiled_nodes: int
    regions: int
    compilers: list[str]
    compile_seconds: float
    #: Why nothing was compiled, if nothing was.
    reason: str


def announce_compile(nodes: int) -> None:
    """A program that knows nothing of omep would seem to hang. A terminal shows progress anyway."""
    if nodes and VARIABLE in os.environ and sys.stderr and not sys.stderr.isatty():
        print(
            f"omep: compiling {counted(nodes, 'node')}; later runs use the cache", file=sys.stderr
        )


def record(model_path: str | None, report: Report) -> None:
    if not (path := os.environ.get(VARIABLE)):
        return
    reasons = [node.reason for node in report.left_on_ort] or [*report.notes, ""]
    entry = SessionAccount(
        model_path or "(from bytes)",
        report.compiled_nodes + len(report.left_on_ort),
        report.compiled_nodes,
        len(report.regions),
        sorted({region.compiler for region in report.regions}),
        report.compile_seconds,
        "" if report.regions else max(dict.fromkeys(reasons), key=reasons.count),
    )
    # A worker may outlive the command and its file. One appending write keeps lines whole.
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
        with os.fdopen(descriptor, "wb") as file:
            file.write(json.dumps(asdict(entry)).encode() + b"\n")


def read(path: Path) -> list[SessionAccount]:
    whole_lines = path.read_bytes().split(b"\n")[:-1]
    return [SessionAccount(**json.loads(line)) for line in whole_lines]
