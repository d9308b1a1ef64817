"""Times each program plainly and under `omep run`, in turns, with a warm cache.

pip install rapidocr piper-tts fastembed
python -m benchmarks.apps
"""

import argparse
import json
import statistics
import subprocess
import sys

import numpy as np

from benchmarks.apps import programs
from omep.comparison.measures import relative_error

RUNNERS = {"ort": [], "omep": ["-m", "omep", "run"]}


def measure(runner, name, calls):
    argv = [sys.executable, *RUNNERS[runner], programs.__file__, name, str(calls)]
    done = subprocess.run(argv, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    account = [line for line in done.stderr.splitlines() if line.startswith("omep: ")]
    return {**json.loads(done.stdout.splitlines()[-1]), "account": account}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(programs.PROGRAMS), metavar="PROGRAM")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--calls", type=int, default=5)
    args = parser.parse_args()
    for name in args.names:
        measure("omep", name, 1)  # downloads and compiles
        rounds = [{r: measure(r, name, args.calls) for r in RUNNERS} for _ in range(args.rounds)]
        last = rounds[-1]
        error = relative_error(np.array(last["omep"]["result"]), np.array(last["ort"]["result"]))
        print(f"{name}: largest error {error:.1e}", *last["omep"]["account"], sep="\n  ")
        for key, label in (("first", "start to first result"), ("call", "each later call")):
            ort, omep = (statistics.median(each[r][key] for each in rounds) for r in RUNNERS)
            print(f"  {label}: ORT {ort:.3f} s, omep {omep:.3f} s, {ort / omep:.2f}×")


if __name__ == "__main__":
    main()
