"""Writing a command's results: never over its input, and never half a file."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from omep.errors import InputError
from omep.files import replacing


def check_output(output: Path, inputs: Iterable[Path | None] = ()) -> None:
    """For a file, before the long work that fills it."""
    if output.is_dir():
        raise InputError(f"{output} is a folder; name a file to write")
    if not output.parent.is_dir():
        raise InputError(f"cannot write {output}: there is no folder {output.parent}")
    if output.exists() and any(path and path.exists() and output.samefile(path) for path in inputs):
        raise InputError(f"{output} is an input of this command; name another file to write")


@contextlib.contextmanager
def atomic_path(output: Path, inputs: Iterable[Path | None] = ()) -> Iterator[Path]:
    """A path for a file or a folder, which becomes ``output`` if the block ends well."""
    check_output(output, inputs)
    with replacing(output) as partial:
        yield partial
