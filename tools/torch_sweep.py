"""Runs all of torch's OpInfo and ModuleInfo cases through omep, and counts how they fare."""

import argparse
import json
import logging
import re
import sys
import warnings
from collections import Counter
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.torch import sweep

TYPES = ("float32", "bfloat16", "float16", "int64", "int32", "int16", "int8", "uint8", "bool")
GROUPS = (*TYPES, "integers", "modules-eval", "modules-train")
DEFAULT_GROUPS = ("float32", "integers", "bool", "modules-eval", "modules-train")


def cases(group, options, arguments):
    common = (options, arguments.samples, arguments.seed, arguments.dynamic)
    if group.startswith("modules"):
        infos, check, variant = sweep.modules(), sweep.check_module, group == "modules-train"
    else:
        variant = sweep.INTEGERS if group == "integers" else [getattr(torch, group)]
        infos, check = sweep.operators(variant), sweep.check_operator
        common += (tuple(arguments.inputs),)
    for name, info in infos.items():
        if re.search(arguments.match, name):
            yield name, check(info, variant, *common)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=DEFAULT_GROUPS)
    parser.add_argument("--match", default="", help="only names that match this expression")
    parser.add_argument("--samples", type=int, default=3, help="at most this many for each case")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dynamic", action="store_true", help="trace with symbolic sizes")
    parser.add_argument("--inputs", nargs="+", choices=sweep.INPUTS, default=["plain"])
    parser.add_argument("--options", type=json.loads, default={"placement": "all"}, help="as JSON")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    wrong = 0
    for group in arguments.groups:
        verdicts, samples = Counter(), 0
        for name, outcome in cases(group, arguments.options, arguments):
            print(
                f"{group}\t{name}\t{outcome.verdict}\t{outcome.samples}\t{outcome.detail}",
                flush=True,
            )
            verdicts[outcome.verdict] += 1
            samples += outcome.samples
        print(f"TOTAL {group}: {verdicts.total()} cases, {samples} samples, {dict(verdicts)}")
        wrong += verdicts["wrong"]
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
