"""Time omep, ONNX Runtime, OpenVINO and llama.cpp side by side, and check their answers.

examples:
  python -m benchmarks --startup --save results.json --chart chart.svg
  python -m benchmarks minilm --threads 1 --quick
  python -m benchmarks 'minilm*' resnet50 --engines omep --seconds 2
  python -m benchmarks 'smollm2*' --llama-bench PATH/llama-bench --gguf smollm2-q4_0.gguf
  python -m benchmarks --load results.json

For OpenVINO without its telemetry: pip install --no-deps openvino
"""

import argparse
import fnmatch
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
from benchmarks.engines import EngineSetup
from benchmarks.generation import LlamaBench, measure_generation
from benchmarks.models import ROWS, GenerationRow, obtain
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
    add("rows", nargs="*", metavar="ROW", help=f"names or patterns; default: {', '.join(ROWS)}")
    add("--models", type=Path, default=Path(folder), help="the models' folder, or $OMEP_MODELS")
    add("--threads", type=int, nargs="+", default=[1, 2])
    add("--engines", nargs="+", choices=("ort", "omep", "openvino"), help="ORT always runs")
    add("--llama-bench", type=Path, metavar="PROGRAM", help="time llama.cpp on SmolLM2's rows")
    add("--gguf", type=Path, metavar="FILE", help="SmolLM2 in pure Q4_0, for --llama-bench")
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
    patterns = args.rows or ["*"]
    if unknown := [pattern for pattern in patterns if not fnmatch.filter(ROWS, pattern)]:
        parser.error(f"no row is named {unknown[0]}; the rows are {', '.join(ROWS)}")
    args.rows = list(
        dict.fromkeys(n for pattern in patterns for n in fnmatch.filter(ROWS, pattern))
    )
    if bool(args.llama_bench) != bool(args.gguf):
        parser.error("--llama-bench and --gguf go together")
    args.llama = args.gguf and LlamaBench(args.llama_bench.absolute(), args.gguf)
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
    if any(isinstance(ROWS[name], GenerationRow) for name in args.rows):
        setting["onnxruntime-genai"] = importlib.metadata.version("onnxruntime-genai")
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
        + ("" if name == "ort" else f" {Speedup(**one['speedup'])}")
        + (f" error {one['error']:.0e}" if one.get("error") else "")
        + ("" if one["right"] else " WRONG")
        for name, one in result.items()
    ]
    print(f"{row.name}, threads={threads}: {', '.join(cells)}", file=sys.stderr)


def _measure(args):
    results = _earlier_results(args)
    seconds = args.seconds or (1 if args.quick else 4)
    for row in map(ROWS.get, args.rows):
        path, is_genai = obtain(row.model, args.models), isinstance(row, GenerationRow)
        engines = [name for name in args.engines if not (is_genai and name == "openvino")]
        for threads in [] if args.no_speed else args.threads:
            setup = EngineSetup(threads, args.options, not args.no_arena)
            if is_genai:
                result = measure_generation(row, path, setup, engines, seconds, args.llama)
            else:
                result = measure_speed(row, args.models, setup, engines, seconds, not args.quick)
            # OpenVINO does not open every model.
            engines = [name for name in engines if name in result]
            results["speed"].setdefault(str(threads), {})[row.name] = result
            if not args.quick:
                peak = f"{2e-9 * peak_multiply_adds(threads):.0f} GFLOP/s"
                results["setting"][f"FMA peak on {threads}"] = peak
            _announce(row, threads, result)
        if args.startup:
            setup = EngineSetup(max(args.threads), args.options, not args.no_arena)
            starts = {name: measure_startup(name, row, path, setup) for name in engines}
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
