"""Race ONNX Runtime, each compiler that is present, and the kernel choices, on these inputs.

Later sessions of the model on this CPU use the winner, unless they choose a compiler or a
placement themselves.
"""

from __future__ import annotations

import argparse
from dataclasses import asdict

from omep.analysis.timing import format_time
from omep.cli import arguments
from omep.options import parse_options
from omep.progress import progress
from omep.report import format_table, printable

HELP = "find the fastest way to run a model here, and keep it"
EXAMPLE = "omep tune model.onnx --dim batch_size=8 --threads 4"

_OPTIONS = ("compiler_path", "compiler_image", "compile_options", "compile_timeout")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    meaning = "how long to time each candidate (default 2)"
    parser.add_argument("--seconds", type=arguments.positive_number, default=2.0, help=meaning)
    arguments.add_tolerance(parser)
    arguments.add_json(parser)
    arguments.add_inputs(parser)
    arguments.add_provider_options(parser, *_OPTIONS, "precision", "winograd", "cache_dir")


def run(args: argparse.Namespace) -> int:
    from omep.analysis.baseline import Baseline
    from omep.analysis.tournament import ORT, Tournament

    options, model = parse_options(arguments.provider_options(args)), arguments.chosen_model(args)
    with progress("opening the model") as say:
        reference = model.on_ort()
        feeds = arguments.chosen_feeds(args, reference)
        baseline = Baseline(model.path, reference, feeds, options.precision, args.tolerance)
        tournament = Tournament(model, reference, feeds, baseline, args.seconds, say)
        winner = tournament.run(options)
    results = sorted(tournament.results.values(), key=lambda result: result.candidate != ORT)
    if args.json:
        arguments.print_json({"winner": winner, "candidates": [asdict(one) for one in results]})
        return 0
    rows = [
        (one.candidate, format_time(one.seconds), str(one.speedup or ""))
        for one in results
        if one.seconds
    ]
    print(format_table(("candidate", "run", "over ORT"), rows))
    if remarks := [f"  {one.candidate}: {one.remark}" for one in results if one.remark]:
        print("\nWhy the others did not win:", *map(printable, remarks), sep="\n")
    if baseline.is_random:
        print("\nThe model is random, so answers were not compared; `omep verify` checks them.")
    print(f"\nWinner: {winner}. Later sessions of this model on this CPU use it.")
    return 0
