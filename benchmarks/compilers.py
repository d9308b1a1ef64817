"""Time onnx-mlir beside ONNX Runtime, and check its answers.

examples:
  OMEP_COMPILER_PATH=/path/to/onnx-mlir python -m benchmarks.compilers
  python -m benchmarks.compilers minilm --threads 2 --flags=--parallel=false --flags=-O2
"""

import argparse
import functools
import importlib.util
import os
import sys
from pathlib import Path

import platformdirs

from benchmarks.engines import EngineSetup, open_engine
from benchmarks.models import ROWS, Row, obtain
from omep.analysis.timing import format_time, race
from omep.comparison.measures import relative_error
from omep.compilers.onnx_mlir.compiler import OnnxMlirCompiler
from omep.errors import OmepError
from omep.native.cpu import describe_host
from omep.options import parse_options

TOLERANCE = 1e-4


def _parse():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.compilers",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    folder = os.environ.get("OMEP_MODELS") or platformdirs.user_cache_dir("omep-benchmarks")
    names = [name for name, row in ROWS.items() if isinstance(row, Row)]
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", default=["minilm", "resnet50"], help=", ".join(names))
    add("--models", type=Path, default=Path(folder), help="the models' folder, or $OMEP_MODELS")
    add("--threads", type=int, nargs="+", default=[1, 2])
    add("--seconds", type=float, default=4, help="for each engine; 0 only compiles and checks")
    add("--flags", action="append", default=[], help="also time onnx-mlir alone with these")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(names):
        parser.error(f"no row is named {min(unknown)}")
    return args


def _contenders(flag_sets):
    onnx_mlir = {"compiler": "onnx-mlir", "compile_timeout": 1800}
    contenders = {
        "onnx-mlir, omep's kernels": {**onnx_mlir, "kernels": "omep"},
        "onnx-mlir alone": {**onnx_mlir, "kernels": "onnx-mlir"},
    }
    if importlib.util.find_spec("om_pyrt"):
        contenders["onnx-mlir, omep's kernels, om_pyrt"] = {
            **onnx_mlir,
            "kernels": "omep",
            "runtime": "om_pyrt",
        }
    for flags in flag_sets:
        contenders[f"onnx-mlir alone, `{flags}`"] = {
            **onnx_mlir,
            "kernels": "onnx-mlir",
            "compile_options": flags,
        }
    return contenders


def _measure(row, path, threads, contenders, seconds):
    """Print a line for each contender, and return whether all had ONNX Runtime's answers."""
    engines = {"ort": open_engine("ort", path, EngineSetup(threads, {}))}
    for name, options in contenders.items():
        engines[name] = open_engine("omep", path, EngineSetup(threads, options))
    runs = {name: functools.partial(engine.run, row.feeds()) for name, engine in engines.items()}
    expected = runs["ort"]()
    errors = {name: relative_error(runs[name](), expected) for name in contenders}
    timings = race(runs, seconds) if seconds else None
    for name, error in errors.items():
        times = ["", "", ""]
        if timings:
            ours, theirs = timings[name], timings["ort"]
            times = [
                format_time(theirs.seconds),
                format_time(ours.seconds),
                ours.speedup_over(theirs),
            ]
        cells = [row.title, threads, name, *times, f"{error:.0e}", engines[name].placement]
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    return all(error <= TOLERANCE for error in errors.values())


def main():
    args = _parse()
    try:
        compiler = OnnxMlirCompiler(parse_options({}))
    except OmepError as error:
        sys.exit(str(error))
    print(f"{describe_host()}; {compiler.installation.version}; {' '.join(compiler.flags)}\n")
    print("| model | threads | compiler | ORT | omep | ratio | error | placement |")
    print("|---" * 8 + "|")
    agreed = [
        _measure(
            row, obtain(row.model, args.models), threads, _contenders(args.flags), args.seconds
        )
        for row in map(ROWS.get, args.rows)
        for threads in args.threads
    ]
    sys.exit(0 if all(agreed) else "Some answers differ from ONNX Runtime's.")


if __name__ == "__main__":
    main()
