"""A model's inputs: the user's own from an ``.npz``, and sensible ones made up for the rest."""

from __future__ import annotations

import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from omep.analysis.models import one_line
from omep.errors import InputError
from omep.graph.model import Array
from omep.options import suggestion

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "str"}
_IMAGE_SIDE, _PAST_LENGTH = 224, 16
#: A length, and a bound on integers, to try in turn. Integers may index something small; audio
#: needs more samples than a window; a model may have few positions, or take one token at a time.
_GUESSES = ((128, 100), (128, 1), (512, 100), (16, 100), (1, 1))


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
        if (wanted := _dtype(accepted[name])).type != array.dtype.type:
            raise InputError(f"{name} is {array.dtype.name}, but the model takes {wanted.name}")
    missing = [one for name, one in inputs.items() if name not in given]
    problem = ""
    for length, most_id in _GUESSES if missing else _GUESSES[:1]:
        shapes = {
            one.name: request.shapes.get(one.name) or _shape(one, sizes, length) for one in missing
        }
        shapes |= {name: array.shape for name, array in given.items()}
        rng = np.random.default_rng(0)
        feeds = given | {one.name: _made_up(one, shapes, most_id, rng) for one in missing}
        try:
            session.run(None, feeds)
        except Exception as error:  # ONNX Runtime's errors have no common base.
            problem = problem or f"({describe(feeds)}) do not fit the model: {one_line(error)}"
        else:
            return feeds
    advice = " Give others with --dim, --shape or --inputs." if missing else ""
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


def _dtype(declared: Any) -> np.dtype[Any]:
    element = re.fullmatch(
        r"tensor\((bool|double|string|float(?:16)?|u?int(?:8|16|32|64))\)", declared.type
    )
    if element is None:
        raise InputError(f"the command cannot feed {declared.name}, which is a {declared.type}")
    return np.dtype(_NUMPY_NAMES.get(element[1], element[1]))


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


def _shape(declared: Any, sizes: Mapping[str, int], length: int) -> tuple[int, ...]:
    is_image = len(declared.shape) == 4 and "past" not in declared.name
    # A recurrent state has its layers first, and its batch second.
    is_state = re.search(r"state|^[hc]n?_?\d*$", declared.name) and len(declared.shape) == 3
    batch_axis = 1 if is_state and isinstance(declared.shape[0], int) else 0

    def choose(name: str, axis: int) -> int:
        if name in sizes or name.isdecimal():
            return sizes[name] if name in sizes else int(name)
        if "+" in name:
            return sum(choose(term.strip(), axis) for term in name.split("+"))
        lowered = name.lower()
        if "total" in lowered:
            past = next((size for key, size in sizes.items() if "past" in key), _PAST_LENGTH)
            return past + sizes.get("sequence_length", length)
        if "past" in lowered:
            return _PAST_LENGTH
        if "batch" in lowered or (axis == batch_axis and not re.search("seq|len|time", lowered)):
            return 1
        if is_image:
            return 3 if axis == 1 or "channel" in lowered else _IMAGE_SIDE
        return length

    return tuple(
        size if isinstance(size, int) else choose(size or "", axis)
        for axis, size in enumerate(declared.shape)
    )


def _made_up(
    declared: Any, shapes: Mapping[str, tuple[int, ...]], most_id: int, rng: np.random.Generator
) -> Array:
    name, shape, dtype = declared.name.lower(), shapes[declared.name], _dtype(declared)
    values: Any
    if dtype.kind == "U":
        return np.full(shape, "text")
    if dtype.kind == "b" or "mask" in name or "scale" in name:
        values = np.ones(shape)
    elif dtype.kind == "f":
        values = rng.standard_normal(shape)
    elif "type" in name or "segment" in name:
        values = np.zeros(shape)
    elif "position" in name and shape:
        values = np.broadcast_to(np.arange(shape[-1]), shape)
    elif name == "sr" or "rate" in name:
        values = np.full(shape, 16_000)
    elif "len" in name and len(shape) <= 1:
        values = np.full(shape, next((other[1] for other in shapes.values() if len(other) > 1), 1))
    else:
        values = rng.integers(0, most_id, shape)
    return np.array(values, dtype, order="C")
