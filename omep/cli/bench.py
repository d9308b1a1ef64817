"""Time a model on ONNX Runtime and on omep, in turns, and compare their answers.

For a folder of onnxruntime-genai, it gives the tokens a second of a prompt and of generation.
With --precision all, it measures each precision and prints one table.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from omep.analysis.timing import Speedup, Timing, format_time, race
from omep.cli import arguments
from omep.errors import InputError
from omep.options import OPTION_TABLE, parse_options
from omep.progress import progress
from omep.report import Report, counted, format_table, printable

if TYPE_CHECKING:
    from omep.analysis.baseline import Verdict
    from omep.analysis.model_files import GenaiConfig
    from omep.analysis.models import Model

HELP = "time a model on ONNX Runtime and on omep"
EXAMPLE = """omep bench hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx --dim batch_size=8
omep bench model.onnx --precision all
omep bench genai-folder --prompt-tokens 512"""

_TITLES = {"ort": "ONNX Runtime", "omep": "omep"}
_PROMPT_TOKENS = 128
_PRECISIONS = next(option.choices for option in OPTION_TABLE if option.name == "precision")
_Engine = TypeVar("_Engine")


@dataclass(frozen=True)
class _Measurement:
    inputs: str
    #: The table of times and the speed-ups, as text and as the fields of the JSON.
    text: str
    fields: dict[str, Any]
    #: Of a run; or of the prompt, and of generation.
    speedups: dict[str, Speedup]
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
        verdict = baseline.judge(session.run(None, feeds), parse_options(options).padding)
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
    return _Measurement(
        describe(feeds), text, fields, {"speed-up": speedup}, verdict, session.report()
    )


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
    speedups = {}
    for (phase, timings), tokens in zip(phases.items(), (len(prompt), 1), strict=True):
        speedup = speedups[phase] = timings["omep"].speedup_over(timings["ort"])
        rates = {name: tokens / timing.seconds for name, timing in timings.items()}
        fields[phase] = {"tokens_per_second": rates, "speedup": asdict(speedup)}
    rows = [
        (
            title,
            *(f"{fields[phase]['tokens_per_second'][name]:,.1f}" for phase in phases),
            format_time(starts[name]),
        )
        for name, title in _TITLES.items()
    ]
    table = format_table(("engine", "prompt tokens/s", "generation tokens/s", "start"), rows)
    lines = (f"Speed-up of the {phase}: {speedup}" for phase, speedup in speedups.items())
    text, inputs = "\n".join([table, "", *lines]), f"a prompt of {len(prompt):,} tokens"
    return _Measurement(inputs, text, fields, speedups, verdict, ours.report())


def _likeness(verdict: Verdict) -> tuple[str, str]:
    """The cosine and the top-1 agreement."""
    pairs = (verdict.cosine, ".5f"), (verdict.top1_agreement, ".1%")
    cosine, top1 = ("-" if value is None else format(value, form) for value, form in pairs)
    return cosine, top1


def _print_one(result: _Measurement, tolerance: float | None) -> None:
    from omep.comparison.measures import TOLERANCE

    verdict = result.verdict
    print(result.text)
    if verdict.error is None:
        print("Largest error: not measured, for the model is random; `omep verify` checks it")
    else:
        is_excused = verdict.error > TOLERANCE and not (tolerance or verdict.difference)
        excuse = ", as this model's roundings explain" if is_excused else ""
        print(f"Largest error: {verdict.error:.1e} of the largest value{excuse}")
        print("Worst cosine: {}; top-1 agreement: {}".format(*_likeness(verdict)))
    if verdict.difference:
        print(f"The answers differ: {verdict.difference}; try `omep verify`")
    print(result.report.summary(), *result.report.notes, sep="\n")


def _print_precisions(results: Mapping[str, _Measurement]) -> None:
    header = ("precision", *results["fp32"].speedups, "largest error", "worst cosine", "top-1")
    rows = [
        (
            precision,
            *map(str, result.speedups.values()),
            "-" if result.verdict.error is None else f"{result.verdict.error:.1e}",
            *_likeness(result.verdict),
        )
        for precision, result in results.items()
    ]
    print(format_table(header, rows))
    for precision, result in results.items():
        if difference := result.verdict.difference:
            print(f"With {precision} the answers differ: {difference}; try `omep verify`")
        for note in result.report.notes:
            print(f"{precision}: {note}")


def _as_json(result: _Measurement) -> dict[str, Any]:
    verdict = result.verdict
    return result.fields | {
        "largest_error": verdict.error,
        "cosine": verdict.cosine,
        "top1_agreement": verdict.top1_agreement,
        "answers_agree": None if verdict.error is None else not verdict.difference,
        "report": result.report.to_json(),
    }


def run(args: argparse.Namespace) -> int:
    from omep.analysis.model_files import GenaiConfig
    from omep.analysis.models import Model, locate
    from omep.native.cpu import describe_host

    compares = (args.precision or "").strip().lower() == "all"
    args.precision = "fp32" if compares else args.precision
    options, found = arguments.provider_options(args), locate(args.model)
    results = {}
    for precision in _PRECISIONS if compares else [parse_options(options).precision]:
        own = options | {"precision": precision}
        if isinstance(found, GenaiConfig):
            results[precision] = _measure_tokens(args, found, own)
        else:
            results[precision] = _measure_runs(args, Model(found, args.threads), own)
    first = next(iter(results.values()))
    if args.json:
        setting = {"model": args.model, "cpu": describe_host(), "threads": args.threads}
        each = {precision: _as_json(result) for precision, result in results.items()}
        arguments.print_json(setting | ({"precisions": each} if compares else _as_json(first)))
    else:
        threads = counted(args.threads, "thread") if args.threads else "default threads"
        print(
            printable(f"{args.model}: {first.inputs}"), f"{describe_host()}, {threads}\n", sep="\n"
        )
        if compares:
            _print_precisions(results)
        else:
            _print_one(first, args.tolerance)
    return int(any(result.verdict.difference for result in results.values()))
