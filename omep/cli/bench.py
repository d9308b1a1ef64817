"""Time a model on ONNX Runtime and on omep, in turns, and compare their answers.

For a folder of onnxruntime-genai, it gives the tokens a second of a prompt and of generation.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from omep.analysis.timing import Timing, format_time, race
from omep.cli import arguments
from omep.errors import InputError
from omep.options import parse_options
from omep.progress import progress
from omep.report import Report, counted, format_table, printable

if TYPE_CHECKING:
    from omep.analysis.baseline import Verdict
    from omep.analysis.model_files import GenaiConfig
    from omep.analysis.models import Model

HELP = "time a model on ONNX Runtime and on omep"
EXAMPLE = """omep bench hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx --dim batch_size=8
omep bench genai-folder --prompt-tokens 512"""

_TITLES = {"ort": "ONNX Runtime", "omep": "omep"}
_PROMPT_TOKENS = 128
_Engine = TypeVar("_Engine")


@dataclass(frozen=True)
class _Measurement:
    inputs: str
    #: The table of times and the speed-ups, as text and as the fields of the JSON.
    text: str
    fields: dict[str, Any]
    verdict: Verdict
    report: Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    meaning = "how long to time each engine (default 3)"
    parser.add_argument("--seconds", type=arguments.positive_number, default=3.0, help=meaning)
    meaning = f"for a folder of onnxruntime-genai: the prompt's length (default {_PROMPT_TOKENS})"
    parser.add_argument("--prompt-tokens", type=_token_count, metavar="N", help=meaning)
    arguments.add_tolerance(parser)
    arguments.add_json(parser)
    arguments.add_inputs(parser)
    arguments.add_provider_options(parser)


def _token_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 1")
    return int(text)


def _timed(start: Callable[[], _Engine]) -> tuple[_Engine, float]:
    started = time.perf_counter()
    return start(), time.perf_counter() - started


def _race(args: argparse.Namespace, *runs: Callable[[], object]) -> dict[str, Timing]:
    return race(dict(zip(_TITLES, runs, strict=True)), args.seconds, pause=args.threads != 1)


def _measure_runs(
    args: argparse.Namespace, model: Model, options: Mapping[str, str]
) -> _Measurement:
    from omep.analysis.baseline import Baseline
    from omep.analysis.inputs import describe

    if args.prompt_tokens:
        raise InputError("--prompt-tokens is for a folder of onnxruntime-genai; use --dim here")
    starts = {}
    with progress("opening the model") as say:
        reference, starts["ort"] = _timed(model.on_ort)
        feeds = arguments.chosen_feeds(args, reference)
        session, starts["omep"] = _timed(lambda: model.on_omep(options))
        say("timing")
        precision = parse_options(options).precision
        baseline = Baseline(model.path, reference, feeds, precision, args.tolerance)
        verdict = baseline.judge(session.run(None, feeds))
        timings = _race(args, lambda: reference.run(None, feeds), lambda: session.run(None, feeds))
    speedup = timings["omep"].speedup_over(timings["ort"])
    fields = {
        "inputs": {name: array.shape for name, array in feeds.items()},
        "seconds": {name: timing.seconds for name, timing in timings.items()},
        "start_seconds": starts,
        "speedup": asdict(speedup),
    }
    rows = [
        (title, format_time(timings[name].seconds), format_time(starts[name]))
        for name, title in _TITLES.items()
    ]
    text = f"{format_table(('engine', 'run', 'start'), rows)}\n\nSpeed-up: {speedup}"
    return _Measurement(describe(feeds), text, fields, verdict, session.report())


def _measure_tokens(
    args: argparse.Namespace, config: GenaiConfig, options: Mapping[str, str]
) -> _Measurement:
    from omep.analysis.baseline import judge_language_model
    from omep.analysis.generation import LanguageModel, made_up_prompt

    if args.inputs or args.dim or args.shape:
        raise InputError(f"a folder takes --prompt-tokens; to give inputs, name {config.decoder}")
    prompt, starts = made_up_prompt(config, args.prompt_tokens or _PROMPT_TOKENS), {}
    with progress("opening the model") as say:
        theirs, starts["ort"] = _timed(lambda: LanguageModel(config, args.threads, None))
        ours, starts["omep"] = _timed(lambda: LanguageModel(config, args.threads, options))
        say("timing")
        precision = parse_options(options).precision
        verdict = judge_language_model(config, ours, theirs, precision, args.tolerance)
        phases = {
            "prompt": _race(args, theirs.prompt_run(prompt), ours.prompt_run(prompt)),
            "generation": _race(args, theirs.token_run(prompt), ours.token_run(prompt)),
        }
    fields: dict[str, Any] = {"prompt_tokens": len(prompt), "start_seconds": starts}
    lines = []
    for (phase, timings), tokens in zip(phases.items(), (len(prompt), 1), strict=True):
        speedup = timings["omep"].speedup_over(timings["ort"])
        rates = {name: tokens / timing.seconds for name, timing in timings.items()}
        fields[phase] = {"tokens_per_second": rates, "speedup": asdict(speedup)}
        lines.append(f"Speed-up of the {phase}: {speedup}")
    rows = [
        (
            title,
            *(f"{fields[phase]['tokens_per_second'][name]:,.1f}" for phase in phases),
            format_time(starts[name]),
        )
        for name, title in _TITLES.items()
    ]
    table = format_table(("engine", "prompt tokens/s", "generation tokens/s", "start"), rows)
    text = "\n".join([table, "", *lines])
    return _Measurement(f"a prompt of {len(prompt):,} tokens", text, fields, verdict, ours.report())


def _describe(verdict: Verdict, tolerance: float | None) -> str:
    from omep.comparison.measures import TOLERANCE

    if verdict.error is None:
        return "Largest error: not measured, for the model is random; `omep verify` checks it"
    text = f"Largest error: {verdict.error:.1e} of the largest value"
    if verdict.difference:
        return f"{text}\nThe answers differ: {verdict.difference}; try `omep verify`"
    is_excused = verdict.error > TOLERANCE and not tolerance
    return f"{text}, as this model's roundings explain" if is_excused else text


def run(args: argparse.Namespace) -> int:
    from omep.analysis.model_files import GenaiConfig
    from omep.analysis.models import Model, locate
    from omep.native.cpu import describe_host

    options, found = arguments.provider_options(args), locate(args.model)
    if isinstance(found, GenaiConfig):
        result = _measure_tokens(args, found, options)
    else:
        result = _measure_runs(args, Model(found, args.threads), options)
    verdict, report = result.verdict, result.report
    if args.json:
        agree = None if verdict.error is None else not verdict.difference
        setting = {"model": args.model, "cpu": describe_host(), "threads": args.threads}
        answers = {"largest_error": verdict.error, "answers_agree": agree}
        arguments.print_json(setting | result.fields | answers | {"report": report.to_json()})
    else:
        threads = counted(args.threads, "thread") if args.threads else "default threads"
        print(
            printable(f"{args.model}: {result.inputs}"), f"{describe_host()}, {threads}", sep="\n"
        )
        print("", result.text, _describe(verdict, args.tolerance), sep="\n")
        print(report.summary(), *report.notes, sep="\n")
    return int(bool(verdict.difference))
