"""Check the installation: compile a small model with each compiler that is present, and run it."""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import platform
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from omep._version import __version__
from omep.cli import arguments
from omep.errors import CompilerNotFoundError, OmepError
from omep.options import PROVIDER_NAME, parse_options
from omep.progress import progress
from omep.report import format_table

HELP = "check the installation"
EXAMPLE = """omep doctor
omep doctor --compiler-path ~/onnx-mlir/build/Release/bin/onnx-mlir"""

_OPTIONS = (
    "compiler",
    "compiler_path",
    "compiler_image",
    "compile_options",
    "runtime",
    "cache_dir",
)

_ORT_FILE = "onnxruntime/__init__.py"


@dataclass(frozen=True)
class Finding:
    name: str
    #: "ok", "absent" for an optional part, or "failed".
    status: str
    detail: str


class _AbsentError(Exception):
    """An optional part is not installed."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_json(parser)
    arguments.add_provider_options(parser, *_OPTIONS, "compile_timeout")


def _platform(_: Mapping[str, str]) -> str:
    from omep.native.cpu import describe_host
    from omep.native.platform.host import is_tested, unsupported_platform
    from omep.native.platform.targets import Platform

    if reason := unsupported_platform():
        raise OmepError(reason)
    system = Platform.host().name + ("" if is_tested() else " (untested)")
    return f"omep {__version__}, Python {platform.python_version()}, {system}, {describe_host()}"


def _cache(options: Mapping[str, str]) -> str:
    from omep.native.cache import open_cache

    cache = open_cache(parse_options(options).cache_dir)
    return cache.note or str(cache.root)


def _ort_package(_: Mapping[str, str]) -> str:
    """ORT's builds are packages of different names with the same files, so pip lets them clash."""
    builds = {
        one.name: one
        for one in importlib.metadata.distributions()
        if f"\n{_ORT_FILE}," in f"\n{one.read_text('RECORD')}"
    }
    listed = " and ".join(f"{name} {one.version}" for name, one in sorted(builds.items()))
    if len(builds) > 1:
        problem = f"{listed} overwrite each other's files, so a GPU's provider may have vanished"
    elif any(not Path(str(one.locate_file(_ORT_FILE))).exists() for one in builds.values()):
        problem = f"{listed} has lost its files, as happens when another build is uninstalled"
    else:
        return listed or "ONNX Runtime was not installed by pip"
    # The plain build is the one that comes unasked, as a dependency.
    kept = min(builds, key=lambda name: (name == "onnxruntime", name))
    removal = f"pip uninstall -y {' '.join(sorted(builds))}"
    raise OmepError(f"{problem}. Run: {removal} && pip install {kept}=={builds[kept].version}")


def _provider(options: Mapping[str, str]) -> str:
    import onnxruntime

    from omep.provider import plugin, probation

    probation.require_working_system(parse_options(options).cache_dir, again=True)
    plugin.register(parse_options(options).cache_dir)
    return f"{PROVIDER_NAME} loads in ONNX Runtime {onnxruntime.__version__}"


def _probe(options: Mapping[str, str]) -> str:
    from omep.native.cache import open_cache
    from omep.session.probe import probe

    seconds = probe(options, open_cache(parse_options(options).cache_dir).root)
    return f"compiled a probe in {seconds:.1f} s, with the right answer"


def _embedded(options: Mapping[str, str]) -> str:
    result = _probe({**options, "compiler": "embedded", "runtime": "native"})
    return f"ziglang {importlib.metadata.version('ziglang')}; {result}"


def _onnx_mlir(options: Mapping[str, str]) -> str:
    from omep.compilers.onnx_mlir.discovery import find_onnx_mlir
    from omep.compilers.select import compiler_name

    parsed = parse_options(options)
    try:
        installation = find_onnx_mlir(parsed)
    except CompilerNotFoundError as error:
        if compiler_name(parsed) == "onnx-mlir":
            raise
        raise _AbsentError(
            "optional; not on PATH, and no compiler_path or compiler_image"
        ) from error
    result = _probe({**options, "compiler": "onnx-mlir"})
    return f"{installation.version} at {installation.location}; {result}"


def _optional_package(name: str, purpose: str) -> Callable[[Mapping[str, str]], str]:
    def check(_: Mapping[str, str]) -> str:
        if importlib.util.find_spec(name) is None:
            raise _AbsentError(f"optional; for {purpose}")
        return f"installed, for {purpose}"

    return check


_CHECKS: dict[str, Callable[[Mapping[str, str]], str]] = {
    "platform": _platform,
    "cache": _cache,
    "packages": _ort_package,
    "provider": _provider,
    "embedded compiler": _embedded,
    "onnx-mlir": _onnx_mlir,
    "om_pyrt": _optional_package("om_pyrt", "runtime=om_pyrt"),
    "torch": _optional_package("torch", 'torch.compile(backend="omep")'),
}


def _check(name: str, options: Mapping[str, str]) -> Finding:
    try:
        with progress(f"checking: {name}"):
            return Finding(name, "ok", _CHECKS[name](options))
    except _AbsentError as absent:
        return Finding(name, "absent", str(absent))
    except Exception as error:  # Whatever is broken is this command's result.
        return Finding(name, "failed", " ".join(str(error).split()) or type(error).__name__)


def run(args: argparse.Namespace) -> int:
    options = arguments.provider_options(args)
    checks = [_check(name, options) for name in _CHECKS]
    healthy = all(check.status != "failed" for check in checks)
    if args.json:
        arguments.print_json({"ok": healthy, "checks": [asdict(check) for check in checks]})
    else:
        rows = [(check.name, check.status, check.detail) for check in checks]
        print(format_table(("check", "status", "detail"), rows))
    return int(not healthy)
