"""Compare every compiled region with ONNX Runtime, on the values that a real run gives it.

A region that disagrees is narrowed to the first node that differs. A folder then gets a small
model, its inputs, and a script that shows the difference.
"""

from __future__ import annotations

import argparse
import itertools
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omep.analysis.files import atomic_path
from omep.cli import arguments
from omep.errors import InputError
from omep.graph.model import Array, Graph
from omep.options import format_options, parse_options
from omep.progress import progress
from omep.report import Report, counted, printable

HELP = "compare every compiled region with ONNX Runtime"
EXAMPLE = "omep verify model.onnx --inputs inputs.npz"

#: A region in a Loop's body runs many times in one run of the model.
_CALLS_COMPARED = 64


@dataclass(frozen=True)
class _Outcome:
    graph: Graph
    #: Kept only for a region that disagrees.
    feeds: Mapping[str, Array]
    difference: str | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    meaning = "where to make the folder omep-mismatch-N, if there is one (default: here)"
    parser.add_argument("-o", "--output", type=Path, default=Path(), metavar="FOLDER", help=meaning)
    arguments.add_json(parser)
    arguments.add_inputs(parser)
    arguments.add_provider_options(parser)


def _compare(args: argparse.Namespace, options: Mapping[str, str]) -> tuple[Report, list[_Outcome]]:
    from omep.provider.verification import observing

    outcomes: dict[int, _Outcome] = {}

    def observe(graph: Graph, feeds: Mapping[str, Array], difference: str | None) -> None:
        earlier = outcomes.get(id(graph))
        if earlier is None or earlier.difference is None:
            outcomes[id(graph)] = _Outcome(graph, feeds if difference else {}, difference)

    model = arguments.chosen_model(args)
    feeds = arguments.chosen_feeds(args, model.on_ort())
    with observing(observe):
        session = model.on_omep({**options, "verify": _CALLS_COMPARED})
        report = session.report()
        session.run(None, feeds)
    return report, list(outcomes.values())


def _investigate(outcome: _Outcome, options: Mapping[str, str], output: Path) -> dict[str, Any]:
    from omep.analysis.narrowing import narrow, write_reproducer

    settled = format_options(parse_options(options)) | {"placement": "all", "verify": "0"}
    fault = narrow(outcome.graph, outcome.feeds, settled)
    output.mkdir(parents=True, exist_ok=True)
    folders = (output / f"omep-mismatch-{number}" for number in itertools.count(1))
    folder = next(one for one in folders if not one.exists())
    with atomic_path(folder) as partial:
        portable = {name: value for name, value in settled.items() if not name.endswith("_dir")}
        write_reproducer(partial, fault, portable)
    last = fault.graph.nodes[-1]
    return {
        "difference": fault.difference or outcome.difference,
        "op_type": last.op_type if fault.difference else None,
        "node": (last.name or last.outputs[0]) if fault.difference else None,
        "nodes": len(fault.graph.nodes),
        "reproducer": folder,
    }


def _tell(mismatch: Mapping[str, Any]) -> None:
    where = f"at {mismatch['op_type']} {mismatch['node']!r}"
    if mismatch["node"] is None:
        where = "in a region that agrees when it is compiled alone"
    script = shlex.join([Path(sys.executable).name, str(mismatch["reproducer"] / "reproduce.py")])
    print(printable(f"Mismatch {where}: {mismatch['difference']}"))
    print(f"  A model of {counted(mismatch['nodes'], 'node')} is beside the script: {script}")


def run(args: argparse.Namespace) -> int:
    options = arguments.provider_options(args)
    if args.output.exists() and not args.output.is_dir():
        raise InputError(f"{args.output} is a file; name a folder")
    with progress("comparing the regions with ONNX Runtime") as say:
        report, outcomes = _compare(args, options)
        say("narrowing the mismatch")
        mismatches = [_investigate(one, options, args.output) for one in outcomes if one.difference]
    if args.json:
        counts = {"regions": len(report.regions), "compared": len(outcomes)}
        arguments.print_json(counts | {"mismatches": mismatches, "report": report.to_json()})
        return int(bool(mismatches))
    print(report.summary())
    if not report.regions:
        print("There is nothing to compare; `omep explain` says why.")
        return 0
    print(f"Compared with ONNX Runtime: {counted(len(outcomes), 'region')}")
    if unchecked := len(report.regions) - len(outcomes):
        print(
            f"Not compared: {counted(unchecked, 'region')}, random or not reached by these inputs"
        )
    for mismatch in mismatches:
        _tell(mismatch)
    if outcomes and not mismatches:
        print("No mismatch")
    return int(bool(mismatches))
