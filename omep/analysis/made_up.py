"""Plausible inputs for a model, made up from their names and declared shapes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from omep.errors import InputError
from omep.graph.model import Array

Shape = tuple[int, ...]

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "str"}
_IMAGE_SIDE = 224
#: The usual sizes of an attention head, and then the others.
_HEAD_SIZES = tuple(dict.fromkeys([64, 128, 96, 80, 256, *range(8, 256, 8)]))


@dataclass(frozen=True)
class _Guess:
    """What is assumed where neither the model nor the user says."""

    length: int
    #: Integers are below this.
    most_id: int
    #: Tokens in a KV cache.
    past: int = 16
    head_size: int = 64


#: Integers may index something small; audio needs more samples than a window; a model may have few
#: positions, or take one token at a time; GroupQueryAttention takes a batch of prompts only first.
_GUESSES = (
    *(_Guess(128, 100), _Guess(128, 1), _Guess(512, 100), _Guess(16, 100)),
    *(_Guess(1, 100), _Guess(1, 1), _Guess(128, 100, past=0)),
)


def numpy_type(declared: Any) -> np.dtype[Any]:
    element = re.fullmatch(
        r"tensor\((bool|double|string|float(?:16)?|u?int(?:8|16|32|64))\)", declared.type
    )
    if element is None:
        raise InputError(f"the command cannot feed {declared.name}, which is a {declared.type}")
    return np.dtype(_NUMPY_NAMES.get(element[1], element[1]))


def candidate_feeds(
    inputs: Sequence[Any],
    given: Mapping[str, Array],
    shapes: Mapping[str, Shape],
    sizes: Mapping[str, int],
) -> Iterator[dict[str, Array]]:
    """Ways to complete the given arrays, the likeliest first.

    ``inputs`` are a session's. ``shapes`` go by inputs' names, and ``sizes`` by dimensions'.
    """
    known = {**shapes, **{name: array.shape for name, array in given.items()}}
    missing = [one for one in inputs if one.name not in given]
    open_head = any(_is_cache(one) and _stated(one, -1, known, sizes) is None for one in missing)
    for guess in _GUESSES if missing else _GUESSES[:1]:
        for head_size in _HEAD_SIZES if open_head else _HEAD_SIZES[:1]:
            layout = _Layout(inputs, known, sizes, replace(guess, head_size=head_size))
            rng = np.random.default_rng(0)
            yield {**given, **{one.name: layout.values(one, rng) for one in missing}}


def _is_cache(declared: Any) -> bool:
    """Whether it holds the keys or values of earlier tokens; an encoder's do not grow."""
    name = declared.name.lower()
    says_so = re.search("past|cache", name) or any("past" in str(n) for n in declared.shape)
    return bool(says_so) and len(declared.shape) >= 3 and not re.search("encoder|cross|mask", name)


def _is_own_mask(declared: Any) -> bool:
    name = declared.name.lower()
    return "mask" in name and "encoder" not in name and len(declared.shape) >= 2


def _token_axis(cache: Any) -> int:
    named = (axis for axis, size in enumerate(cache.shape) if re.search("past|seq", str(size)))
    return next(named, len(cache.shape) - 2)


def _stated(
    declared: Any, axis: int, shapes: Mapping[str, Shape], sizes: Mapping[str, int]
) -> int | None:
    """The size, if the user or the model gives it."""
    size = shapes.get(declared.name, declared.shape)[axis]
    return size if isinstance(size, int) else sizes.get(size)


class _Layout:
    """Every input's shape under one guess. Masks and positions follow the cache's length."""

    def __init__(
        self,
        inputs: Sequence[Any],
        known: Mapping[str, Shape],
        sizes: Mapping[str, int],
        guess: _Guess,
    ) -> None:
        self._known, self._sizes, self._guess = known, sizes, guess
        self._past = 0
        caches = list(filter(_is_cache, inputs))
        others = [one for one in inputs if not _is_cache(one) and not _is_own_mask(one)]
        others.sort(key=lambda one: not re.fullmatch("(decoder_)?input(_ids|s_embeds)", one.name))
        tokens = next((one for one in others if len(known.get(one.name, one.shape)) > 1), None)
        total = self._stated_total(inputs, tokens)
        self._length = min(guess.length, total or guess.length)
        #: The number of new tokens.
        self._count = self._shape(tokens)[1] if tokens else 1
        if caches:
            past = _stated(caches[0], _token_axis(caches[0]), known, sizes)
            if past is None:
                past = guess.past if total is None else max(total - self._count, 0)
            self._past = past
        self._shapes = {one.name: self._shape(one) for one in inputs}
        for mask in filter(_is_own_mask, inputs if caches and total is None else ()):
            self._shapes[mask.name] = (*self._shapes[mask.name][:-1], self._past + self._count)

    def _stated_total(self, inputs: Sequence[Any], tokens: Any) -> int | None:
        # Careless exports name a mask's length as they do the new tokens'.
        shared = tokens.shape if tokens else ()
        sizes = {name: size for name, size in self._sizes.items() if name not in shared}
        totals = [_stated(one, -1, self._known, sizes) for one in filter(_is_own_mask, inputs)]
        totals += (size for name, size in sizes.items() if "total" in name.lower())
        return next(filter(None, totals), None) if any(map(_is_cache, inputs)) else None

    def _shape(self, declared: Any) -> Shape:
        if declared.name in self._known:
            return self._known[declared.name]
        return tuple(
            size if isinstance(size, int) else self._size(declared, size or "", axis)
            for axis, size in enumerate(declared.shape)
        )

    def _size(self, declared: Any, name: str, axis: int) -> int:
        rank, lowered, is_cache = len(declared.shape), name.lower(), _is_cache(declared)
        if name in self._sizes or name.isdecimal():
            return self._sizes[name] if name in self._sizes else int(name)
        if "+" in name:
            return sum(self._size(declared, term.strip(), axis) for term in name.split("+"))
        if "past" in lowered or (is_cache and axis == _token_axis(declared)):
            return self._past
        if "total" in lowered:
            return self._past + self._sizes.get("sequence_length", self._length)
        if is_cache and axis == rank - 1:
            return self._guess.head_size
        # A recurrent state, and a cache of keys and values together, has its batch second.
        is_state = re.search(r"state|^[hc]n?_?\d*$", declared.name) and rank == 3
        second = (is_state or (is_cache and rank == 5)) and isinstance(declared.shape[0], int)
        if "batch" in lowered or (axis == bool(second) and not re.search("seq|len|time", lowered)):
            return 1
        if rank == 4 and not re.search("past|cache|mask", declared.name):
            return 3 if axis == 1 or "channel" in lowered else _IMAGE_SIDE
        return self._length

    def values(self, declared: Any, rng: np.random.Generator) -> Array:
        name, shape = declared.name.lower(), self._shapes[declared.name]
        dtype = numpy_type(declared)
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
            values = np.broadcast_to(self._past + np.arange(shape[-1]), shape)
        elif name == "sr" or "rate" in name:
            values = np.full(shape, 16_000)
        elif "len" in name and all(size == 1 for size in shape[1:]):
            values = np.full(shape, self._length_named(name))
        else:
            values = rng.integers(0, self._guess.most_id, shape)
        return np.array(values, dtype, order="C")

    def _length_named(self, name: str) -> int:
        total = self._past + self._count
        # GroupQueryAttention's seqlens_k is the position of the last token.
        if "seqlens_k" in name:
            return total - 1
        return total if "total" in name else self._past if "past" in name else self._count
