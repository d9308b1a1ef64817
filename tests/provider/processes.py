"""Running Python in a new process, and measuring this one."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
SEGFAULT = 0xC0000005 if sys.platform == "win32" else -signal.SIGSEGV


def environment(**variables):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": paths, **{k: str(v) for k, v in variables.items()}}


def start_python(code, *arguments, **variables):
    argv = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(argv, env=environment(**variables), **pipes)


def finish(process, status=0):
    """What the process printed, and its errors."""
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, output + errors
    return output, errors


def run_python(code, *arguments, status=0, **variables):
    return finish(start_python(code, *arguments, **variables), status)


def resident_megabytes():
    return psutil.Process().memory_info().rss / 2**20


def page_faults():
    import resource  # Windows has none.

    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
