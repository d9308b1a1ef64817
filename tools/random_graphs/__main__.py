"""Checks random graphs against stock ONNX Runtime, with every tensor against a guard page.

With --encoders, the graphs are encoders on padded batches. With --speed, larger graphs are timed
beside ORT instead. A seed always gives the same graph. A wrong or slow one is shrunk and printed.
"""

import argparse
import collections
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

from tools.random_graphs import speed
from tools.random_graphs.campaign import run
from tools.random_graphs.judge import Setup

_GRAPHS_TO_A_MODEL = 20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=10_000, help="how many graphs")
    parser.add_argument("--seeds", type=int, nargs="+", help="just these graphs")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes")
    parser.add_argument("--no-shrink", action="store_true", help="only name the wrong seeds")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--encoders", action="store_true", help="draw attention masks and pooling")
    mode.add_argument("--speed", action="store_true", help="time graphs of realistic sizes")
    parser.add_argument("--threads", type=int, default=1, help="for each engine, with --speed")
    arguments = parser.parse_args()
    seeds = arguments.seeds or range(arguments.first, arguments.first + arguments.count)
    if arguments.speed:
        return int(not speed.run(seeds, arguments.threads, not arguments.no_shrink))
    # A region has one proof about padding, so each encoder needs a model of its own.
    together = 1 if arguments.encoders else _GRAPHS_TO_A_MODEL
    models = [
        (list(group), Setup.of(number, arguments.encoders), not arguments.no_shrink)
        for number, group in itertools.groupby(seeds, lambda seed: seed // together)
    ]
    counts = collections.Counter()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for found in pool.map(lambda model: run(*model), models):
            counts += found
            print(f"{counts['graphs']} graphs", end="\r", file=sys.stderr, flush=True)
    for verdict, count in sorted({"wrong graphs": 0, **counts}.items()):
        print(f"{count:7} {verdict}")
    return int(counts["wrong graphs"] > 0)


if __name__ == "__main__":
    sys.exit(main())
