"""The table of what onnx-mlir takes, and the view of one node that its rules work with."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from omep.compilers.onnx_mlir.guard import Guard, RefusalError, at_most
from omep.compilers.onnx_mlir.program import Shape, StagedNode, StagedProgram, StagedValue
from omep.graph import symbolic as sym
from omep.graph.model import Array, DType
from omep.graph.symbolic import Size

FLOAT32 = frozenset({DType.FLOAT32})
FLOATS = FLOAT32 | {DType.FLOAT64}
INDICES = frozenset({DType.INT32, DType.INT64})
SIGNED = INDICES | {DType.INT8, DType.INT16}
UNSIGNED = frozenset({DType.UINT8, DType.UINT16, DType.UINT32, DType.UINT64})
BYTES = frozenset({DType.INT8, DType.UINT8})
BOOL = frozenset({DType.BOOL})
WIDE = FLOATS | INDICES
NUMBERS = FLOATS | SIGNED | UNSIGNED
ANY = NUMBERS | BOOL

#: Checks a node's limits and shapes, and returns its outputs.
Rule = Callable[["Site"], StagedValue | Sequence[StagedValue | None]]


@dataclass(frozen=True)
class Support:
    rule: Rule
    #: The first opset whose form of the operator is taken.
    since: int
    #: Element types of the input at ``typed_input``.
    types: frozenset[DType]
    typed_input: int
    #: What the rule refuses, in words for the docs.
    limits: str


TABLE: dict[str, Support] = {}


def takes(
    op_types: str, types: frozenset[DType], *, since: int = 7, typed: int = 0, limits: str = ""
) -> Callable[[Rule], Rule]:
    """Enter the operators, separated by spaces, in the table."""

    def enter(rule: Rule) -> Rule:
        TABLE.update(dict.fromkeys(op_types.split(), Support(rule, since, types, typed, limits)))
        return rule

    return enter


def refuse_if(condition: object, reason: str) -> None:
    if condition:
        raise RefusalError(reason)


@dataclass
class Site:
    """A rule may change the inputs and attributes until it asks for the outputs."""

    program: StagedProgram
    op_type: str
    inputs: list[StagedValue | None]
    attributes: dict[str, Any] = field(default_factory=dict)
    #: Which of the outputs the node has.
    wanted: tuple[bool, ...] = (True,)

    @property
    def guard(self) -> Guard:
        return self.program.guard

    @property
    def present(self) -> list[StagedValue]:
        return [value for value in self.inputs if value is not None]

    def optional(self, position: int) -> StagedValue | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def __getitem__(self, position: int) -> StagedValue:
        value = self.optional(position)
        if value is None:
            raise RefusalError(f"input {position} is missing")
        return value

    def __setitem__(self, position: int, value: StagedValue | None) -> None:
        self.inputs += [None] * (position + 1 - len(self.inputs))
        self.inputs[position] = value

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def only(self, attribute: str, *allowed: object) -> None:
        """Refuse any other value of the attribute. The first allowed one is its default."""
        found = self.get(attribute, allowed[0])
        refuse_if(found not in allowed, f"onnx-mlir does not support {attribute}={found}")

    def axis(self, axis: int, rank: int | None = None) -> int:
        rank = self[0].rank if rank is None else rank
        refuse_if(not -rank <= axis < rank, f"axis {axis} is out of range")
        return axis % rank

    def own_axis(self, default: int, rank: int | None = None) -> int:
        """The ``axis`` attribute, which onnx-mlir then gets as a number that is not negative."""
        axis = self.attributes["axis"] = self.axis(self.get("axis", default), rank)
        return axis

    def axes(self, position: int, rank: int | None = None) -> list[int]:
        """Constant axes, which onnx-mlir then gets as numbers that are not negative."""
        axes = [self.axis(axis, rank) for axis in self.array(position, "axes").ravel().tolist()]
        refuse_if(len(set(axes)) < len(axes), "an axis is repeated")
        self[position] = self.literal(axes)
        return axes

    def array(self, position: int, what: str) -> Array:
        constant = self[position].constant
        if constant is None:
            raise RefusalError(f"the {what} must be constant")
        return constant

    def static(self, size: Size, what: str) -> int:
        size = self.guard.resolve(size)
        if not isinstance(size, int):
            raise RefusalError(f"the {what} must be fixed")
        return size

    def sizes(self, position: int, what: str) -> list[Size]:
        """The integers in a small input, whenever they become known."""
        value = self[position]
        refuse_if(not self.program.is_trackable(value), f"the length of the {what} must be fixed")
        return [self.guard.resolve(size) for size in self.program.elements(value).flat]

    def literal(self, data: Any, dtype: DType = DType.INT64) -> StagedValue:
        return self.program.constant(np.array(data, dtype.numpy))

    def require_shape(self, position: int, shape: Sequence[Size], what: str) -> None:
        if (value := self.optional(position)) is not None:
            problem = f"the {what} has the wrong shape"
            refuse_if(value.rank != len(shape), problem)
            for size, expected in zip(value.shape, shape, strict=True):
                self.guard.require_equal(expected, size, problem)

    def broadcast(self, shapes: Iterable[Sequence[Size]]) -> Shape:
        result: list[Size] = []
        for shape in shapes:
            result = [1] * (len(shape) - len(result)) + result
            for axis in range(-len(shape), 0):
                result[axis] = self.guard.broadcast(result[axis], shape[axis])
        return tuple(result)

    def require_within(self, position: int, ranges: Sequence[tuple[Size, Size]]) -> None:
        """Integer ``i`` of the input must lie in the half-open range ``i % len(ranges)``."""
        guard, value, problem = self.guard, self[position], "an index is out of range"
        ranges = [(guard.resolve(low), guard.resolve(high)) for low, high in ranges]
        static = [size for pair in ranges for size in pair if isinstance(size, int)]
        is_proven = value.bounds is not None and len(static) == 2 * len(ranges)
        extremes: list[Sequence[Size]] | None = None
        if value.constant is not None:
            columns = value.constant.reshape(-1, len(ranges)).T
            extremes = [(int(c.min()), int(c.max())) if c.size else () for c in columns]
        elif self.program.is_at_hand(value) and value.stage == self.program.stage:
            extremes = [list(c) for c in self.program.elements(value).reshape(-1, len(ranges)).T]
        elif is_proven and all(
            sym.less(bound, low) == 0 and sym.less(bound, high) == 1
            for bound in value.bounds or ()
            for low, high in ranges
        ):
            return
        if extremes is None:
            limits = guard.array(size for pair in ranges for size in pair)
            tensor = f"&{self.program.tensor(value)}, {value.dtype.value}"
            guard.check("REQUIRE_WITHIN", f"{tensor}, {len(ranges)}, ({limits})", problem)
            return
        for (low, high), indices in zip(ranges, extremes, strict=True):
            for index in indices:
                inside = at_most(low, index) * sym.less(index, high)
                guard.require_argument(inside, problem)

    def outputs(self, *types: tuple[DType, Sequence[Size | None]]) -> list[StagedValue | None]:
        """Give the node to onnx-mlir. A size of ``None`` is one that depends on the data."""
        program = self.program
        refuse_if(any(self.wanted[len(types) :]), "onnx-mlir lacks one of its outputs")
        values = [
            program.value(dtype, (), program.stage) if wanted else None
            for (dtype, _), wanted in zip(types, self.wanted, strict=False)
        ]
        step = StagedNode(
            self.op_type, tuple(self.inputs), tuple(values), dict(self.attributes), program.stage
        )
        program.steps.append(step)
        for value, (_, shape) in zip(values, types, strict=False):
            if value is not None:
                program.measure(value, shape)
                self.guard.require_room(value.shape, value.dtype.numpy.itemsize)
        return values

    def output(self, shape: Sequence[Size | None], dtype: DType | None = None) -> StagedValue:
        value = self.outputs((dtype or self[0].dtype, shape))[0]
        if value is None:
            raise RefusalError("it has no output")
        return value

    def follow(
        self, result: StagedValue, compute: Callable[..., Any], *sources: StagedValue
    ) -> StagedValue:
        """Let the guard do the same as the node, if the node is arithmetic on sizes."""
        program = self.program
        if program.is_trackable(result) and all(map(program.is_at_hand, sources)):
            elements = np.asarray(compute(*map(program.elements, sources)), object)
            program.track(result, elements.reshape(program.static_shape(result) or ()))
        return result

    def emit(self, op_type: str, *inputs: StagedValue | None, **attributes: Any) -> StagedValue:
        """Add a node with one output, as part of what replaces this one."""
        result = TABLE[op_type].rule(Site(self.program, op_type, list(inputs), attributes))
        value = result if isinstance(result, StagedValue) else result[0]
        assert value is not None
        return value

    def hidden(self, sizes: StagedValue) -> StagedValue:
        """The same integers, from a node that onnx-mlir's analysis of sizes cannot see through."""
        least = self.literal(np.iinfo(sizes.dtype.numpy).min, sizes.dtype)
        result = Site(self.program, "Max", [sizes, least]).output(sizes.shape)
        result.elements, result.bounds = sizes.elements, sizes.bounds
        return result

    def dimensions(self, value: StagedValue, axes: Sequence[int]) -> StagedValue:
        """A tensor that holds some of the value's sizes."""
        if not axes:
            return self.literal([])
        return self.emit("Gather", self.emit("Shape", value), self.literal(axes))
