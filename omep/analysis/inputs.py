"""A model's inputs: the user's own from an ``.npz``, and sensible ones made up for the rest."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from omep.analysis.made_up import candidate_feeds, numpy_type
from omep.analysis.models import one_line
from omep.errors import InputError
from omep.graph.model import Array
from omep.options import suggestion


@dataclass(frozen=True)
class InputRequest:
    file: Path | None = None
    #: By the name of a dimension.
    sizes: Mapping[str, int] = field(default_factory=dict)
    #: By the name of an input.
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


def choose_feeds(session: Any, request: InputRequest) -> dict[str, Array]:
    """Feeds that ONNX Runtime's ``session`` has been seen to accept."""
    inputs = {one.name: one for one in session.get_inputs()}
    accepted = inputs | {one.name: one for one in session.get_overridable_initializers()}
    given = _read_npz(request.file) if request.file else {}
    if list(given) == [f"arr_{position}" for position in range(len(inputs))]:
        given = dict(zip(inputs, given.values(), strict=True))
    _check_names("input", [*given, *request.shapes], list(accepted))
    named = [size for one in inputs.values() for size in one.shape if isinstance(size, str)]
    _check_names("dimension", list(request.sizes), list(dict.fromkeys(named)))
    sizes = dict(request.sizes)
    for name, shape in (
        {name: a.shape for name, a in given.items()} | dict(request.shapes)
    ).items():
        _learn_sizes(accepted[name], shape, sizes)
    for name, array in given.items():
        if (wanted := numpy_type(accepted[name])).type != array.dtype.type:
            raise InputError(f"{name} is {array.dtype.name}, but the model takes {wanted.name}")
    problem = ""
    for feeds in candidate_feeds(list(inputs.values()), given, request.shapes, sizes):
        try:
            session.run(None, feeds)
        except Exception as error:  # ONNX Runtime's errors have no common base.
            problem = problem or f"({describe(feeds)}) do not fit the model: {one_line(error)}"
        else:
            return feeds
    advice = " Give others with --dim, --shape or --inputs." if inputs.keys() - given else ""
    raise InputError(f"the inputs {problem.rstrip('.')}.{advice}")


def describe(feeds: Mapping[str, Array], most: int = 4) -> str:
    parts = [f"{name} {'×'.join(map(str, a.shape)) or 'scalar'}" for name, a in feeds.items()]
    rest = [f"and {len(parts) - most} more"] if len(parts) > most else []
    return ", ".join([*parts[:most], *rest]) or "no inputs"


def _read_npz(path: Path) -> dict[str, Array]:
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not an .npz file; numpy.savez(FILE, name=array) writes one")
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = {name: archive[name] for name in archive.files}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path}: {one_line(error)}") from error
    if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise InputError(f"{path} holds something other than arrays, or nothing")
    # ONNX Runtime would read the other byte order as this machine's.
    return {name: a.astype(a.dtype.newbyteorder("="), copy=False) for name, a in arrays.items()}


def _check_names(kind: str, names: Sequence[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            listed = f"It has {', '.join(known)}." if known else "It names none."
            raise InputError(f"the model has no {kind} {name!r}. {listed}{suggestion(name, known)}")


def _learn_sizes(declared: Any, shape: Sequence[int], sizes: dict[str, int]) -> None:
    """ONNX Runtime shows an unknown rank as no sizes, so that fits any shape."""
    pairs = list(zip(declared.shape, shape, strict=False))
    fits = all(size == wanted for wanted, size in pairs if isinstance(wanted, int))
    if declared.shape and (len(shape) != len(declared.shape) or not fits):
        wanted = f"the model takes {declared.shape}"
        raise InputError(f"{declared.name} has shape {list(shape)}, but {wanted}")
    for name, size in pairs:
        if isinstance(name, str):
            sizes.setdefault(name, size)
