"""Show which nodes are compiled, and why the others stay on ONNX Runtime.

With --html the model is also run, and one page shows the partition and where the time goes.
"""

from __future__ import annotations

import argparse
from dataclasses import asdict
from pathlib import Path

from omep.analysis.files import atomic_path, check_output
from omep.cli import arguments
from omep.progress import progress

HELP = "show what is compiled, and why the rest is not"
EXAMPLE = """omep explain model.onnx
omep explain model.onnx --html model.html --dim batch_size=8"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    meaning = "write the page (default: the model's name with .html, in this folder)"
    parser.add_argument("--html", nargs="?", const="", metavar="FILE", help=meaning)
    arguments.add_json(parser)
    arguments.add_inputs(parser)
    arguments.add_provider_options(parser)


def run(args: argparse.Namespace) -> int:
    options, model = arguments.provider_options(args), arguments.chosen_model(args)
    if args.html is None:
        with progress("opening the model"):
            if args.inputs or args.dim or args.shape:
                arguments.chosen_feeds(args, model.on_ort())
            session = model.on_omep(options)
        if args.json:
            arguments.print_json(session.report().to_json())
        else:
            print(session.report())
        return 0

    from omep.analysis.explanation import explain
    from omep.analysis.inputs import describe
    from omep.analysis.page import render_page

    page, inputs = Path(args.html or f"{model.path.stem}.html"), (model.path, args.inputs)
    check_output(page, inputs)
    with progress("profiling the model"):
        feeds = arguments.chosen_feeds(args, model.on_ort())
        explanation = explain(model, options, feeds)
    title = args.model if args.model.startswith("hf:") else model.path.name
    with atomic_path(page, inputs) as partial:
        text = render_page(title, describe(feeds), explanation)
        partial.write_text(text, encoding="utf-8", errors="replace")
    if args.json:
        left = [asdict(one.node) | {"seconds": one.seconds} for one in explanation.left_on_ort]
        times = {"ort": explanation.ort_times, "omep": explanation.omep_times, "left_on_ort": left}
        arguments.print_json(explanation.report.to_json() | {"times": times, "page": page})
    else:
        print(f"{explanation.report}\n\nWrote {page}")
    return 0
