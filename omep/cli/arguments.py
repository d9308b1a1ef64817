"""The arguments that several commands share."""

from __future__ import annotations

import argparse
import json
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omep.options import OPTION_TABLE, parse_options

if TYPE_CHECKING:
    from omep.analysis.models import Model
    from omep.graph.model import Array

_MOST_THREADS = 1024


def positive_number(text: str) -> float:
    try:
        if 0 < (number := float(text)) < math.inf:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _threads(text: str) -> int:
    if not text.isdecimal() or int(text) > _MOST_THREADS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number up to {_MOST_THREADS}")
    return int(text)


def _size(text: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"(.+?)\s*=\s*(\d{1,12})", text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=SIZE, as in batch_size=8")
    return match[1], int(match[2])


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    if not (match := re.fullmatch(r"(.+?)\s*=\s*(\d{1,12}([x×,]\s*\d{1,12})*)", text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is not INPUT=SHAPE, as in x=1x3x224x224")
    return match[1], tuple(map(int, re.findall(r"\d+", match[2])))


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a file, or hf:OWNER/REPOSITORY[@REVISION]/PATH"
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")


def add_inputs(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("inputs (those not given are made up)").add_argument
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add("--inputs", type=Path, metavar="FILE.npz", help="arrays, by the names of the inputs")
    add("--dim", type=_size, metavar="NAME=SIZE", help="a named dimension's size", **repeated)
    add("--shape", type=_shape, metavar="INPUT=AxB", help="an input's whole shape", **repeated)
    add("--threads", type=_threads, default=0, metavar="N", help="default: as ONNX Runtime chooses")


def add_tolerance(parser: argparse.ArgumentParser) -> None:
    meaning = "the largest error, over the largest value (default 1e-3, more if the model rounds)"
    parser.add_argument("--tolerance", type=positive_number, metavar="E", help=meaning)


def add_provider_options(parser: argparse.ArgumentParser, *names: str) -> None:
    """A flag for each of the named options, or for all."""
    group = parser.add_argument_group("provider options")
    for option in OPTION_TABLE:
        if option.name in names or not names:
            # The option parser gives the better message for a wrong choice.
            metavar = option.metavar or "|".join(option.choices)
            flag = f"--{option.name.replace('_', '-')}"
            bare: dict[str, Any] = {"nargs": "?", "const": "1"} if metavar == "0|1" else {}
            group.add_argument(flag, metavar=metavar, help=option.help, **bare)


def provider_options(args: argparse.Namespace) -> dict[str, str]:
    """Those that were given as flags, checked."""
    flags = {option.name: getattr(args, option.name, None) for option in OPTION_TABLE}
    given = {name: value for name, value in flags.items() if value is not None}
    parse_options(given)
    return given


def chosen_model(args: argparse.Namespace) -> Model:
    from omep.analysis.models import Model, resolve_model

    return Model(resolve_model(args.model), args.threads)


def chosen_feeds(args: argparse.Namespace, reference: Any) -> dict[str, Array]:
    from omep.analysis.inputs import InputRequest, choose_feeds

    return choose_feeds(reference, InputRequest(args.inputs, dict(args.dim), dict(args.shape)))


def print_json(data: Any) -> None:
    """JSON has no infinity, so an infinite error is null."""
    plain = json.loads(json.dumps(data, default=str), parse_constant=lambda _: None)
    print(json.dumps(plain, indent=2))
