"""Time a model on ONNX Runtime and on omep, in turns, and compare their answers."""

from __future__ import annotations

import argparse
import time
from dataclasses import asdict

from omep.analysis.timing import format_time, race
from omep.cli import arguments
from omep.options import parse_options
from omep.progress import progress
from omep.report import counted, format_table, printable

HELP = "time a model on ONNX Runtime and on omep"
EXAMPLE = "omep bench hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx --dim batch_size=8"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    meaning = "how long to time each engine (default 3)"
    parser.add_argument("--seconds", type=arguments.positive_number, default=3.0, help=meaning)
    arguments.add_tolerance(parser)
    arguments.add_json(parser)
    arguments.add_inputs(parser)
    arguments.add_provider_options(parser)


def run(args: argparse.Namespace) -> int:
    from omep.analysis.baseline import Baseline
    from omep.analysis.inputs import describe
    from omep.comparison.measures import TOLERANCE
    from omep.native.cpu import describe_host

    options, model = arguments.provider_options(args), arguments.chosen_model(args)
    with progress("opening the model") as say:
        started = time.perf_counter()
        reference = model.on_ort()
        ort_start = time.perf_counter() - started
        feeds = arguments.chosen_feeds(args, reference)
        started = time.perf_counter()
        session = model.on_omep(options)
        starts = {"ort": ort_start, "omep": time.perf_counter() - started}
        say("timing")
        report, precision = session.report(), parse_options(options).precision
        baseline = Baseline(model.path, reference, feeds, precision, args.tolerance)
        verdict = baseline.judge(session.run(None, feeds))
        runs = {"ort": lambda: reference.run(None, feeds), "omep": lambda: session.run(None, feeds)}
        timings = race(runs, args.seconds, pause=args.threads != 1)
    speedup = timings["omep"].speedup_over(timings["ort"])
    differs = verdict.difference is not None
    if args.json:
        arguments.print_json(
            {
                "model": args.model,
                "cpu": describe_host(),
                "threads": args.threads,
                "inputs": {name: array.shape for name, array in feeds.items()},
                "seconds": {name: timing.seconds for name, timing in timings.items()},
                "start_seconds": starts,
                "speedup": asdict(speedup),
                "largest_error": verdict.error,
                "answers_agree": None if baseline.is_random else not differs,
                "report": report.to_json(),
            }
        )
        return int(differs)
    threads = counted(args.threads, "thread") if args.threads else "default threads"
    print(printable(f"{args.model}: {describe(feeds)}"), f"{describe_host()}, {threads}", sep="\n")
    rows = [
        (title, format_time(timings[name].seconds), format_time(starts[name]))
        for name, title in (("ort", "ONNX Runtime"), ("omep", "omep"))
    ]
    print(f"\n{format_table(('engine', 'run', 'start'), rows)}\n")
    print(f"Speed-up: {speedup}")
    if verdict.error is None:
        print("Largest error: not measured, for the model is random; `omep verify` checks it")
    else:
        rounds = verdict.error > TOLERANCE and not differs and not args.tolerance
        excuse = ", as this model's roundings explain" if rounds else ""
        print(f"Largest error: {verdict.error:.1e} of the largest value{excuse}")
    if differs:
        print(f"The answers differ: {verdict.difference}; try `omep verify`")
    print(report.summary(), *report.notes, sep="\n")
    return int(differs)
