"""A region as onnx-mlir will see it: stages of nodes, each behind a guard.

The guard works out every shape from the inputs. Where it needs data that the region itself
computes, such as indices, the stage ends there, so that the data can be checked before its use.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from omep.compilers.onnx_mlir.guard import Guard, from_c
from omep.graph import symbolic as sym
from omep.graph.model import Array, DType, Graph, TensorType
from omep.graph.symbolic import Size

Shape = tuple[Size, ...]
#: The stage of a value that is there from the start.
GIVEN = -1
_MOST_TRACKED = 16
#: The domain of the nodes that become onnx-mlir's Custom operator.
CALL_DOMAIN = "omep"


@dataclass(eq=False)
class StagedValue:
    name: str
    dtype: DType
    shape: Shape
    stage: int = GIVEN
    constant: Array | None = None
    #: The sizes that a small integer tensor holds, as an array of objects.
    elements: Array | None = None
    #: Bounds on the elements of an integer tensor that is made from a constant.
    bounds: tuple[int, int] | None = None
    #: Axes whose sizes the guard learns only from the tensor itself.
    measured_axes: tuple[int, ...] = ()
    #: For the result of a ReduceMean: its input.
    mean_of: StagedValue | None = None
    #: For an image that is only a Transpose of one with its channels last: that one.
    channels_last: StagedValue | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclass(frozen=True)
class StagedNode:
    """A node at the opset that onnx-mlir is given."""

    op_type: str
    inputs: tuple[StagedValue | None, ...]
    outputs: tuple[StagedValue | None, ...]
    attributes: Mapping[str, Any]
    stage: int
    domain: str = ""


@dataclass(frozen=True)
class KernelCall:
    """Nodes of the region that omep's kernels compute."""

    graph: Graph
    #: The position among the region's constants of each of the graph's.
    constants: tuple[int, ...]
    op_types: tuple[str, ...]


def call_name(index: int) -> str:
    """The operator of that call's node, and so the C function that onnx-mlir's code calls."""
    return f"omep_call_{index}"


@dataclass
class StagedProgram:
    guard: Guard = field(default_factory=Guard)
    steps: list[StagedNode] = field(default_factory=list)
    #: The values that the adapter holds, by their places in its table. Inputs come first.
    slots: dict[StagedValue, int] = field(default_factory=dict)
    calls: list[KernelCall] = field(default_factory=list)
    #: The input that holds the address of a run's ``call_context``.
    context: StagedValue = field(default_factory=lambda: StagedValue("context", DType.INT64, (1,)))
    #: Inputs that have a shape but no elements, by the stage that takes them.
    blanks: dict[tuple[int, DType, Shape], StagedValue] = field(default_factory=dict)
    _value_count: int = 0

    @property
    def stage(self) -> int:
        return len(self.guard.stages) - 1

    def value(self, dtype: DType, shape: Sequence[Size], stage: int = GIVEN) -> StagedValue:
        self._value_count += 1
        return StagedValue(f"v{self._value_count}", dtype, tuple(shape), stage)

    def constant(self, array: Array) -> StagedValue:
        value = self.value(DType.of(array), array.shape)
        value.constant = array
        if array.dtype.kind in "iu" and array.size:
            value.bounds = (int(array.min()), int(array.max()))
        return value

    def blank(self, dtype: DType, shape: Sequence[Size]) -> StagedValue:
        """An input by which the guard tells onnx-mlir's code a shape."""
        key = self.stage, dtype, tuple(map(self.guard.resolve, shape))
        if key not in self.blanks:
            self.blanks[key] = self.value(dtype, key[2])
        return self.blanks[key]

    def call(
        self, call: KernelCall, inputs: Sequence[StagedValue], dtype: DType, shape: Sequence[Size]
    ) -> StagedValue:
        """Add a call. onnx-mlir makes its result, in the likeness of a blank."""
        result = self.value(dtype, shape, self.stage)
        operands = (self.blank(dtype, shape), self.context, *inputs)
        attributes = {"shape_infer_pattern": "SameAs", "inputs_for_infer": (0,)}
        name = call_name(len(self.calls))
        self.steps.append(
            StagedNode(name, operands, (result,), attributes, self.stage, CALL_DOMAIN)
        )
        self.calls.append(call)
        return result

    def given(self, known: TensorType) -> StagedValue:
        """A value from outside, which is checked against its type."""
        assert known.shape is not None
        guard, value = self.guard, self.value(known.dtype, ())
        slot = self.slot(value)
        guard.subject = f"input {slot} of the region"
        rank = len(known.shape)
        guard.check("REQUIRE", f"values[{slot}].rank == {rank}", f"its rank must be {rank}")
        for axis, size in enumerate(known.shape):
            if isinstance(size, int):
                test = f"values[{slot}].shape[{axis}] == {size}"
                guard.check("REQUIRE", test, f"its size on axis {axis} must be {size}")
        self.measure(value, [size if isinstance(size, int) else None for size in known.shape])
        if known.elements is not None and self.is_trackable(value):
            found = self.elements(value)
            for actual, stated in zip(found.flat, known.elements, strict=False):
                if stated is not None:
                    guard.require_equal(actual, stated, f"it must hold {stated}")
            self.track(value, found)
        return value

    def measure(self, value: StagedValue, shape: Sequence[Size | None]) -> None:
        """Set the shape, reading the sizes that are ``None`` from the tensor itself."""
        value.measured_axes = tuple(axis for axis, size in enumerate(shape) if size is None)
        value.shape = tuple(
            from_c(f"{self.tensor(value)}.shape[{axis}]") if size is None else size
            for axis, size in enumerate(shape)
        )

    def slot(self, value: StagedValue) -> int:
        return self.slots.setdefault(value, len(self.slots))

    def tensor(self, value: StagedValue) -> str:
        """The value as the guard's C sees it, which ends the stage that computes it."""
        if value.stage == self.stage:
            self.guard.end_stage()
        return f"values[{self.slot(value)}]"

    def static_shape(self, value: StagedValue) -> tuple[int, ...] | None:
        sizes = [self.guard.resolve(size) for size in value.shape]
        static = tuple(size for size in sizes if isinstance(size, int))
        return static if len(static) == value.rank else None

    def is_trackable(self, value: StagedValue) -> bool:
        shape = self.static_shape(value)
        if shape is None or value.dtype not in (DType.INT64, DType.INT32, DType.BOOL):
            return False
        return value.constant is not None or math.prod(shape) <= _MOST_TRACKED

    def is_at_hand(self, value: StagedValue) -> bool:
        """Whether the guard can know the elements without ending the stage."""
        return self.is_trackable(value) and (value.elements is not None or value.stage < self.stage)

    def elements(self, value: StagedValue) -> Array:
        """The elements of a trackable value."""
        if value.constant is not None:
            return value.constant.astype(np.int64).astype(object)
        if value.elements is None:
            shape = self.static_shape(value)
            assert shape is not None
            tensor = self.tensor(value)
            reads = (
                f"integer_at(&{tensor}, {value.dtype.value}, {i})" for i in range(math.prod(shape))
            )
            sizes = [from_c(read, signed=True) for read in reads]
            if value.dtype == DType.BOOL:
                sizes = [sym.unequal(size, 0) for size in sizes]
            value.elements = np.array(sizes, object).reshape(shape)
        return value.elements

    def track(self, value: StagedValue, elements: Array) -> None:
        sizes = [self.guard.resolve(size) for size in elements.flat]
        value.elements = np.array(sizes, object).reshape(elements.shape)
        if all(isinstance(size, int) for size in sizes):
            value.constant = value.elements.astype(np.int64).astype(value.dtype.numpy)

    def declared_types(self, values: Iterable[StagedValue]) -> list[TensorType]:
        """Types in which only sizes that are proven equal share a name."""
        names: dict[Size, str] = {}

        def declared(size: Size) -> int | str:
            size = self.guard.resolve(size)
            return size if isinstance(size, int) else names.setdefault(size, f"n{len(names)}")

        return [TensorType(value.dtype, tuple(map(declared, value.shape))) for value in values]

    def type_of(self, value: StagedValue) -> TensorType:
        def known(size: Size) -> int | None:
            size = self.guard.resolve(size)
            return size if isinstance(size, int) else None

        elements = None if value.elements is None else tuple(map(known, value.elements.flat))
        if elements is not None and all(element is None for element in elements):
            elements = () if not elements else None
        return TensorType(value.dtype, tuple(map(known, value.shape)), elements)
