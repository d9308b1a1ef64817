"""Time a model on ONNX Runtime and on omep, in turns, and compare their answers."""

from __future__ import annotations

import argparse
import time
from dataclasses import asdict

from omep.analysis.timing import format_time, race
from omep.cli import arguments
from omep.options import parse_options
from omep.progress import progress
from omep.report import counted, format_table, op_types_in, printable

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
    from omep.analysis.inputs import describe
    from omep.comparison import NOISE, default_tolerance, relative_error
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
        tolerance = args.tolerance or default_tolerance(op_types_in(report), precision)
        wanted = reference.run(None, feeds)
        is_random = relative_error(reference.run(None, feeds), wanted) > NOISE
        error = relative_error(session.run(None, feeds), wanted)
        runs = {"ort": lambda: reference.run(None, feeds), "omep": lambda: session.run(None, feeds)}
        timings = race(runs, args.seconds, pause=args.threads != 1)
    speedup = timings["omep"].speedup_over(timings["ort"])
    differs = error > tolerance and not is_random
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
                "largest_error": None if is_random else error,
                "answers_agree": None if is_random else not differs,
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
    if is_random:
        print("Largest error: not measured, for the model is random; `omep verify` checks it")
    else:
        advice = f", past the tolerance of {tolerance:g}; try `omep verify`" if differs else ""
        print(f"Largest error: {error:.1e} of the largest value{advice}")
    print(report.summary(), *report.notes, sep="\n")
    return int(differs)
