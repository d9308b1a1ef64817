"""Time omep, ONNX Runtime and OpenVINO side by side, and check their answers.

examples:
  python -m benchmarks --startup --save results.json --chart chart.svg
  python -m benchmarks minilm --threads 1 --quick
  python -m benchmarks --load results.json

For OpenVINO without its telemetry: pip install --no-deps openvino
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import sys
from pathlib import Path

import onnxruntime
import platformdirs

import omep
from benchmarks.chart import chart
from benchmarks.engines import TITLES, Setup
from benchmarks.models import ROWS, obtain
from benchmarks.peak import peak_multiply_adds
from benchmarks.speed import measure_speed
from benchmarks.startup import measure_startup
from benchmarks.tables import markdown
from omep.analysis.timing import Speedup, format_time
from omep.compilers.select import compiler_name
from omep.errors import OmepError
from omep.native.cpu import describe_host
from omep.options import parse_options


def _parse():
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    folder = os.environ.get("OMEP_MODELS") or platformdirs.user_cache_dir("omep-benchmarks")
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"default: all of {', '.join(ROWS)}")
    add("--models", type=Path, default=Path(folder), help="the models' folder, or $OMEP_MODELS")
    add("--threads", type=int, nargs="+", default=[1, 2])
    add("--engines", nargs="+", choices=TITLES, help="ORT always runs, as the peer")
    add("--seconds", type=float, help="for each engine in each row (default 4; 1 with --quick)")
    add("--quick", action="store_true", help="only omep and ORT, and no share of the peak")
    add("--startup", action="store_true", help="also measure start-up time and memory")
    add("--no-speed", action="store_true", help="skip the timing of runs")
    add("--no-arena", action="store_true", help="turn ORT's memory arena off")
    add("-o", "--option", action="append", default=[], metavar="NAME=VALUE", help="for omep")
    add("--save", type=Path, metavar="JSON", help="add the results to this file")
    add("--load", type=Path, metavar="JSON", help="show saved results, and measure nothing")
    add("--chart", type=Path, metavar="SVG", help="draw the results")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"no row is named {min(unknown)}; the rows are {', '.join(ROWS)}")
    if args.engines is None:
        args.engines = ["omep"] if args.quick else ["omep", "openvino"]
        if not args.quick and importlib.util.find_spec("openvino") is None:
            print("OpenVINO is left out: `pip install --no-deps openvino` adds it", file=sys.stderr)
            args.engines.remove("openvino")
    args.engines = list(dict.fromkeys(["ort", *args.engines]))
    args.options = dict(option.partition("=")[::2] for option in args.option)
    return args


def _setting(args):
    setting = {
        "CPU": describe_host(),
        "omep": omep.__version__,
        "compiler": compiler_name(parse_options(args.options)),
        "ONNX Runtime": onnxruntime.__version__,
        "arena": "off" if args.no_arena else "on",
        "options": " ".join(args.option) or "defaults",
    }
    if "openvino" in args.engines:
        setting["OpenVINO"] = importlib.metadata.version("openvino")
    return setting


def _earlier_results(args):
    setting = _setting(args)
    if not (args.save and args.save.exists()):
        return {"setting": setting, "speed": {}, "startup": {}}
    results = json.loads(args.save.read_text())
    for name, value in setting.items():
        if results["setting"].setdefault(name, value) != value:
            sys.exit(f"{args.save} has results for another {name}: name a new file")
    return results


def _announce(row, threads, result):
    cells = [
        f"{name} {format_time(one['seconds'])}"
        + ("" if name == "ort" else f" {Speedup(**one['speedup'])} error {one['error']:.0e}")
        + ("" if one["right"] else " WRONG")
        for name, one in result.items()
    ]
    print(f"{row.name}, threads={threads}: {', '.join(cells)}", file=sys.stderr)


def _measure(args):
    results = _earlier_results(args)
    seconds = args.seconds or (1 if args.quick else 4)
    for row in map(ROWS.get, args.rows or ROWS):
        path = obtain(row.model, args.models)
        for threads in [] if args.no_speed else args.threads:
            setup = Setup(threads, args.options, not args.no_arena)
            result = measure_speed(row, args.models, setup, args.engines, seconds, not args.quick)
            results["speed"].setdefault(str(threads), {})[row.name] = result
            if not args.quick:
                peak = f"{2e-9 * peak_multiply_adds(threads):.0f} GFLOP/s"
                results["setting"][f"FMA peak on {threads}"] = peak
            _announce(row, threads, result)
        if args.startup:
            setup = Setup(max(args.threads), args.options, not args.no_arena)
            starts = {name: measure_startup(name, row, path, setup) for name in args.engines}
            results["startup"][row.name] = starts
        if args.save:
            args.save.write_text(json.dumps(results, indent=1) + "\n")
    return results


def main():
    args = _parse()
    try:
        results = json.loads(args.load.read_text()) if args.load else _measure(args)
    except (OmepError, OSError) as error:
        sys.exit(f"benchmarks: {error}")
    print(markdown(results))
    if args.chart and results["speed"]:
        args.chart.write_text(chart(results))
    rows = (result for by_row in results["speed"].values() for result in by_row.values())
    if not all(result["omep"]["right"] for result in rows if "omep" in result):
        sys.exit("benchmarks: omep's answers are wrong")


if __name__ == "__main__":
    main()
