"""Finding onnx-mlir, and running it as a local program or in a container."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import subprocess
import sys
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from omep.errors import CompileError, CompilerNotFoundError, OptionError
from omep.native.process import run_tool
from omep.options import Options

INSTALL_GUIDE = "https://github.com/onnx/onnx-mlir/blob/main/README.md"
_PROGRAM = "onnx-mlir"
_VERSION_LINE = re.compile(rf"^.*{_PROGRAM} version", re.MULTILINE)
_ENGINES = ("docker", "podman")
_PLACES_IN_FOLDER = (".", "bin", "Release/bin", "Debug/bin")
_CONTAINER_FOLDER = "/omep"
#: Not ``compile_timeout``, which may be short: the first call may pull an image.
_VERSION_SECONDS = 600
_REMOVAL_SECONDS = 20


class Installation(ABC):
    @property
    @abstractmethod
    def location(self) -> str:
        """Where it is, for people."""

    @abstractmethod
    def run(self, arguments: Sequence[str], folder: Path | None, timeout: float) -> str:
        """Run the compiler in the folder, and return what it printed."""

    @property
    def banner(self) -> str:
        """All that ``--version`` prints."""
        return _banner(self)

    @property
    def version(self) -> str:
        return next(line for line in self.banner.splitlines() if _PROGRAM in line).strip()

    @property
    def host_cpu(self) -> str | None:
        """This machine's CPU, as the compiler's LLVM names it."""
        found = re.search(r"^\s*Host CPU: ([\w.-]+)", self.banner, re.MULTILINE)
        return found[1] if found else None

    @property
    def identity(self) -> str:
        return f"{self.banner}\n{self.location}"


@functools.cache
def _banner(installation: Installation) -> str:
    try:
        banner = installation.run(["--version"], None, _VERSION_SECONDS)
    except CompileError as error:
        raise _not_found(f"{installation.location} does not run: {error}") from error
    # An engine reports on its pull first.
    found = _VERSION_LINE.search(banner)
    if found is None:
        raise _not_found(f"{installation.location} is not onnx-mlir: it printed {banner[:200]!r}")
    return banner[found.start() :]


@dataclass(frozen=True)
class LocalProgram(Installation):
    path: Path
    #: Size and time of change, for a rebuilt compiler keeps its version.
    stamp: tuple[int, int]

    @property
    def location(self) -> str:
        return str(self.path)

    @property
    def identity(self) -> str:
        return f"{self.banner}\n{self.stamp}\n{os.environ.get('ONNX_MLIR_FLAGS', '')}"

    def run(self, arguments: Sequence[str], folder: Path | None, timeout: float) -> str:
        return run_tool([self.path, *arguments], timeout, folder, label=_PROGRAM)


@dataclass(frozen=True)
class ContainerImage(Installation):
    engine: Path
    image: str
    #: Inside the image. ``None`` is its own entry point if that is onnx-mlir, as IBM's is.
    program: str | None

    @property
    def location(self) -> str:
        return f"{self.image} under {self.engine.name}"

    def run(self, arguments: Sequence[str], folder: Path | None, timeout: float) -> str:
        program = self.program or (None if _enters_compiler(self) else _PROGRAM)
        return self.enter(program, arguments, folder, timeout)

    def enter(
        self, program: str | None, arguments: Sequence[str], folder: Path | None, timeout: float
    ) -> str:
        """Run the program, or else the image's entry point."""
        name, is_podman = f"omep-{uuid.uuid4().hex}", self.engine.resolve().name == "podman"
        command = [str(self.engine), "run", "--rm", f"--name={name}", "--network=none"]
        if not is_podman:  # Under podman, the container's root is the user already.
            command.append(f"--user={os.getuid()}:{os.getgid()}")
        if folder is not None:
            # --mount is read as a line of CSV.
            source = '"source={}"'.format(str(folder.resolve()).replace('"', '""'))
            mount = f"--mount=type=bind,{source},target={_CONTAINER_FOLDER}"
            command += [mount + ",relabel=private" * is_podman, f"--workdir={_CONTAINER_FOLDER}"]
        if program:
            command.append(f"--entrypoint={program}")
        command += [self.image, *arguments]
        # Killing the engine's client leaves the container running.
        removal = [str(self.engine), "rm", "--force", name]
        try:
            label = f"{_PROGRAM} in {self.engine.name}"
            return run_tool(command, timeout, label=label, if_orphaned=removal)
        except BaseException:
            with contextlib.suppress(OSError, subprocess.SubprocessError):
                subprocess.run(removal, capture_output=True, timeout=_REMOVAL_SECONDS, check=False)
            raise


@functools.cache
def _enters_compiler(image: ContainerImage) -> bool:
    try:
        return (
            _VERSION_LINE.search(image.enter(None, ["--version"], None, _VERSION_SECONDS))
            is not None
        )
    except CompileError:
        return False


def find_onnx_mlir(options: Options) -> Installation:
    """Raises ``CompilerNotFoundError``. It starts nothing, so it cannot tell if the find works."""
    if sys.platform != "linux":
        raise _not_found("omep loads onnx-mlir's libraries only on Linux")
    if options.compiler_image:
        return _find_container(options.compiler_image, options.compiler_path)
    if options.compiler_path:
        given = Path(options.compiler_path).expanduser()
        inside = [given / place / _PROGRAM for place in _PLACES_IN_FOLDER]
        places = list(map(str, inside if given.is_dir() else [given.absolute(), given]))
        looked = f"compiler_path names no program: omep tried {', '.join(dict.fromkeys(places))}"
    else:
        places = [_PROGRAM]
        looked = (
            "compiler_path and compiler_image are not set, and there is no onnx-mlir on PATH "
            f"({os.environ.get('PATH', '')})"
        )
    for place in places:
        if found := shutil.which(place):
            path = Path(found).absolute()
            status = path.stat()
            return LocalProgram(path, (status.st_size, status.st_mtime_ns))
    raise _not_found(looked)


def _find_container(image: str, program: str | None) -> Installation:
    if not re.fullmatch(r"\w[\w.:/@+-]*", image):
        raise OptionError(f"compiler_image={image!r} is not the name of an image.")
    for engine in _ENGINES:
        if found := shutil.which(engine):
            return ContainerImage(Path(found).absolute(), image, program)
    path = os.environ.get("PATH", "")
    raise _not_found(f"compiler_image is set, but neither docker nor podman is on PATH ({path})")


def _not_found(cause: str) -> CompilerNotFoundError:
    return CompilerNotFoundError(
        f"omep cannot use onnx-mlir. {cause}. To install it, see {INSTALL_GUIDE}; "
        "or set compiler=embedded to use omep's own compiler."
    )
