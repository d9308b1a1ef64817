"""On a system where omep has never been tested, a child process tries it first.

A fault there may be a crash, which no process could catch in itself. The verdict is cached.
"""

from __future__ import annotations

import os
import platform
import sys
from pathlib import Path

from omep.errors import CompileError, CompilerKilledError, CompileTimeoutError, OmepError
from omep.hashing import digest, source_digest
from omep.native.cache import open_cache
from omep.native.cpu import host_cpu
from omep.native.platform.host import is_tested
from omep.native.platform.targets import Platform
from omep.native.process import run_tool
from omep.native.toolchain import ToolchainMissingError, toolchain_identity
from omep.options import OPTION_TABLE

_KIND = "probation"
_IN_CHILD = "_OMEP_PROBING"
_TIMEOUT_SECONDS = 120
#: Failures that may pass, and so are not cached, by the key of the verdict.
_passing_failures: dict[str, str] = {}


def _key() -> str | None:
    """``None`` if no probe is wanted, or if there is no compiler to build one."""
    if is_tested() or _IN_CHILD in os.environ:
        return None
    import onnxruntime

    try:
        tools = toolchain_identity(), onnxruntime.__version__, sys.version
    except ToolchainMissingError:
        return None
    return digest(source_digest(), *tools, platform.release(), host_cpu().identity)


def is_due(cache_dir: Path | None) -> bool:
    """Whether ``require_working_system`` would have to wait for the probe."""
    return (key := _key()) is not None and _verdict(key, cache_dir) is None


def require_working_system(cache_dir: Path | None, *, again: bool = False) -> None:
    if (key := _key()) is None:
        return
    failure = None if again else _verdict(key, cache_dir)
    if failure is None:
        failure = _probe(key, cache_dir)
    if failure:
        raise OmepError(f"omep is untested on {Platform.host().name}, and here {failure}")


def _verdict(key: str, cache_dir: Path | None) -> str | None:
    """The words of a failure, which are empty for a success."""
    failure: str | None = open_cache(cache_dir).read_record(_KIND, key)
    return _passing_failures.get(key) if failure is None else failure


def _probe(key: str, cache_dir: Path | None) -> str:
    cache, options = open_cache(cache_dir), {option.variable for option in OPTION_TABLE}
    variables = {name: value for name, value in os.environ.items() if name not in options}
    variables |= {_IN_CHILD: "1", "OMEP_ENABLE": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    argv = [sys.executable, "-P", "-m", "omep.session.probe", str(cache.root)]
    try:
        run_tool(argv, _TIMEOUT_SECONDS, label="its probe", env=variables)
        failure = ""
    except (CompileTimeoutError, CompilerKilledError) as error:
        return _passing_failures.setdefault(key, str(error))
    except CompileError as error:
        failure = str(error)
    cache.write_record(_KIND, key, failure)
    return failure
