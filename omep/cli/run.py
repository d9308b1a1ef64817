"""Run a Python program with the provider first in every CPU session of ONNX Runtime.

The program need know nothing of omep, and its worker processes are included. The exit code is
the program's own. An account of what was compiled follows on standard error.
"""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from omep.cli import arguments
from omep.errors import InputError, OmepError
from omep.native.platform.children import pass_on_signal
from omep.options import OPTION_TABLE, format_options, parse_options
from omep.planning import account
from omep.report import counted, printable
from omep.session.preload.hook_file import worker_environment

HELP = "run an unmodified program with the provider in every CPU session"
EXAMPLE = """omep run app.py --its-own-flag
omep run --precision bf16 -m my_package.server"""
RUNS_A_PROGRAM = True
_BAD_INPUT = 2
_MOST_LINES = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "omep run [provider options] (SCRIPT | COMMAND | -m MODULE) [ARGUMENT ...]"
    rest = argparse.REMAINDER
    parser.add_argument("-m", dest="module", nargs=rest, help="a module, then its arguments")
    parser.add_argument("program", nargs=rest, help="a script or a command, then its arguments")
    arguments.add_provider_options(parser)


def run(args: argparse.Namespace) -> int:
    try:
        argv = _command_line(args.module, args.program)
        variables = {**os.environ, **worker_environment("all"), **_option_variables(args)}
        with tempfile.TemporaryDirectory(prefix="omep-run-", ignore_cleanup_errors=True) as folder:
            (file := Path(folder, "sessions")).touch()
            status = _wait_for(argv, {**variables, account.VARIABLE: str(file)})
            sessions = account.read(file)
    except (OmepError, OSError) as error:
        print(f"omep: {printable(str(error))}", file=sys.stderr)
        return _BAD_INPUT
    for line in _summary(sessions):
        print(f"omep: {printable(line)}", file=sys.stderr)
    return status if status >= 0 else 128 - status


def _command_line(module: list[str] | None, program: list[str]) -> list[str]:
    if module:
        return [sys.executable, "-m", *module, *program]
    words = program[1:] if program[:1] == ["--"] else program
    if not words:
        raise InputError("name a program to run, as in `omep run app.py`")
    if Path(words[0]).exists():
        return [sys.executable, "--", *words]
    if shutil.which(words[0]):
        return words
    raise InputError(f"there is no file or command {words[0]}")


def _option_variables(args: argparse.Namespace) -> dict[str, str]:
    """Paths are made absolute, for the program may change its folder."""
    given = arguments.provider_options(args)
    texts = {**given, **format_options(parse_options(given))}
    return {option.variable: texts[option.name] for option in OPTION_TABLE if option.name in texts}


def _wait_for(argv: Sequence[str], variables: Mapping[str, str]) -> int:
    program = subprocess.Popen(argv, env=variables, close_fds=False)

    def pass_on(number: int, _: object) -> None:
        pass_on_signal(program, number)

    names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGBREAK")
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    previous = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        return program.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _summary(sessions: Sequence[account.SessionAccount]) -> list[str]:
    if not sessions:
        return ["the program made no CPU session of ONNX Runtime, so nothing was compiled"]
    alike = defaultdict(list)
    for session in sessions:
        alike[session.model, session.nodes, session.compiled_nodes].append(session)
    lines = [_describe(group) for group in alike.values()]
    if len(lines) > _MOST_LINES:
        return [*lines[:_MOST_LINES], f"and {counted(len(lines) - _MOST_LINES, 'more model')}"]
    return lines


def _describe(group: Sequence[account.SessionAccount]) -> str:
    first = group[0]
    name = Path(first.model).name + (f" ({len(group)} sessions)" if len(group) > 1 else "")
    if not first.regions:
        return f"{name}: nothing compiled: {first.reason}"
    seconds = sum(session.compile_seconds for session in group)
    return (
        f"{name}: {first.compiled_nodes} of {counted(first.nodes, 'node')} compiled in "
        f"{counted(first.regions, 'region')} by the {' and '.join(first.compilers)} compiler, "
        + (f"in {seconds:.1f} s" if seconds else "from the cache")
    )
