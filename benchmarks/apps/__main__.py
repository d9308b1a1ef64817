"""Times each program plainly and under `omep run`, in turns, with a warm cache.

pip install rapidocr piper-tts fastembed
python -m benchmarks.apps
python -m benchmarks.apps fastembed_mixed
"""

import argparse
import json
import statistics
import subprocess
import sys

import numpy as np

from benchmarks.apps import programs
from omep.comparison.measures import relative_error

OMEP = ["-m", "omep", "run"]
RUNNERS = {"ORT": [], "omep": OMEP}
#: fastembed pools outside its model, so only this option lets omep skip the padded tokens.
MORE_RUNNERS = {"fastembed_mixed": {"omep with padding=skip": [*OMEP, "--padding", "skip"]}}


def measure(runner, name, calls):
    argv = [sys.executable, *runner, programs.__file__, name, str(calls)]
    done = subprocess.run(argv, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    account = [line for line in done.stderr.splitlines() if line.startswith("omep: ")]
    return {**json.loads(done.stdout.splitlines()[-1]), "account": account}


def compare(name, rounds, calls):
    runners = RUNNERS | MORE_RUNNERS.get(name, {})
    ours = [label for label in runners if label != "ORT"]
    for label in ours:
        measure(runners[label], name, 1)  # downloads and compiles
    runs = [
        {k: measure(runner, name, calls) for k, runner in runners.items()} for _ in range(rounds)
    ]
    for label in ours:
        got, wanted = (np.array(runs[-1][k]["result"]) for k in (label, "ORT"))
        error = relative_error(got, wanted)
        print(
            f"{name}, {label}: largest error {error:.1e}", *runs[-1][label]["account"], sep="\n  "
        )
        for key, what in (("first", "start to first result"), ("call", "each later call")):
            ort, omep = (statistics.median(run[k][key] for run in runs) for k in ("ORT", label))
            print(f"  {what}: ORT {ort:.3f} s, omep {omep:.3f} s, {ort / omep:.2f}×")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(programs.PROGRAMS), metavar="PROGRAM")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--calls", type=int, default=5)
    args = parser.parse_args()
    for name in args.names:
        compare(name, args.rounds, args.calls)


if __name__ == "__main__":
    main()
