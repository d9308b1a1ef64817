"""Parses the command line, and turns errors into one line and an exit code."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from omep._version import __version__
from omep.errors import CompilerNotFoundError, InputError, OmepError, OmepWarning, OptionError
from omep.report import printable
from omep.session.enablement import spare_own_sessions

#: Modules of this package, each with HELP, EXAMPLE, add_arguments(parser) and run(args) -> int.
#: They import what is heavy inside ``run``, so that ``--help`` is quick.
COMMANDS = (
    "bench",
    "explain",
    "verify",
    "tune",
    "compile",
    "library",
    "run",
    "cache",
    "doctor",
    "enable",
    "disable",
)

FAILED, BAD_INPUT, INTERRUPTED, BROKEN_PIPE = 1, 2, 130, 141
_EXIT_CODES = "exit codes: 0 success, 1 a check or a compile failed, 2 bad input, 130 interrupted"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter, **settings)

    def error(self, message: str) -> NoReturn:
        self.exit(BAD_INPUT, f"{self.prog}: {message} (see {self.prog} --help)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="omep",
        description="Compile ONNX models for this CPU, and run them in ONNX Runtime.",
        epilog=_epilog("omep bench hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx"),
    )
    parser.add_argument("--version", action="version", version=f"omep {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"omep.cli.{name}")
        command = commands.add_parser(
            name, help=module.HELP, description=module.__doc__, epilog=_epilog(module.EXAMPLE)
        )
        module.add_arguments(command)
        command.set_defaults(command=module)
    return parser


def _epilog(example: str) -> str:
    lines = "".join(f"  {line.strip()}\n" for line in example.strip().splitlines())
    return f"example:\n{lines}\n{_EXIT_CODES}"


def _complain(message: object, status: int) -> int:
    print(f"omep: {' '.join(printable(str(message)).split())}", file=sys.stderr)
    return status


def _show_warnings_plainly() -> None:
    usual = warnings.formatwarning

    def format_warning(message: Any, category: Any, *rest: Any, **more: Any) -> str:
        if issubclass(category, OmepWarning):
            return f"omep: warning: {message}\n"
        return usual(message, category, *rest, **more)

    warnings.formatwarning = format_warning


def _with_compile_options_joined(words: Sequence[str]) -> list[str]:
    """Their value starts with a dash, so argparse would take it for another flag."""
    joined = list(words)
    # What follows `run` may be the program's own.
    while joined[:1] != ["run"] and "--compile-options" in joined[:-1]:
        at = joined.index("--compile-options")
        joined[at : at + 2] = ["=".join(joined[at : at + 2])]
    return joined


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.errors == "strict":
            stream.reconfigure(errors="backslashreplace")
    _show_warnings_plainly()
    words = _with_compile_options_joined(sys.argv[1:] if argv is None else argv)
    args = build_parser().parse_args(words or ["--help"])
    if getattr(args.command, "RUNS_A_PROGRAM", False):
        return int(args.command.run(args))
    spare_own_sessions()
    try:
        status = int(args.command.run(args))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _complain("interrupted", INTERRUPTED)
    except BrokenPipeError:
        # Python flushes again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except (InputError, OptionError, CompilerNotFoundError, OSError) as error:
        return _complain(error, BAD_INPUT)
    except MemoryError as error:
        return _complain(f"out of memory: {error}", FAILED)
    except OmepError as error:
        return _complain(error, FAILED)
    except Exception as error:
        if not type(error).__module__.startswith("onnxruntime"):
            raise
        return _complain(error, FAILED)
    return status
