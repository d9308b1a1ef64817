"""Walks a graph, and lowers each node to tensors and steps."""

from __future__ import annotations

import heapq
import math
import re
from collections.abc import Mapping
from typing import cast

from omep.compilers.embedded.builder import TIE, Builder, UnsupportedError, storing_cost
from omep.compilers.embedded.ir.arithmetic import constant, cost
from omep.compilers.embedded.ir.expr import Buffer, Compute, Const, Load, Scalar, loads, walk
from omep.compilers.embedded.ir.steps import Check, Program
from omep.compilers.embedded.ir.symbols import DIM, RANK, READ
from omep.compilers.embedded.ir.tensor import Shape, Tensor, view
from omep.compilers.embedded.ops.registry import (
    NEWEST_OPSET,
    OLDEST_OPSET,
    OPERATORS,
    Operation,
    Operator,
    PackedConstant,
    Reads,
)
from omep.compilers.embedded.target import Target
from omep.compilers.interface import UNKNOWN_RANK
from omep.errors import CompileError
from omep.graph import symbolic as sym
from omep.graph.inference import ShapeInference
from omep.graph.links import values_read
from omep.graph.model import HALVES, DType, Graph, Node, TensorType, is_structural
from omep.graph.symbolic import Size

#: An expression is stored once it has this many nodes, to bound the size of a loop.
_LARGEST_EXPRESSION = 96
#: How many nodes ahead the uses of a value may meet again for it to stay in registers.
_LOOKAHEAD = 32
#: ORT's cost of dispatching a node, in microseconds.
_NODE_COST = 0.5
#: Dynamic sizes may well make a tensor so many times as large as typical ones do.
_GROWTH = 4096
#: ORT's forms of these are less exact, and faster by the time of so many passes over memory.
_ORTS_LEAD = {"Exp": 0.6, "Sigmoid": 0.6, "Atan": 0.6, "Acos": 0.6, "Tanh": 0.2}


class GraphLowering:
    def __init__(
        self, graph: Graph, builder: Builder, equal_sizes: Mapping[Size, Check] | None = None
    ) -> None:
        self._equal_sizes = equal_sizes or {}
        #: The symbols that stand for inputs' sizes, in the order in which a run can read them.
        self.dynamic_sizes: list[Size] = []
        self._named_sizes: dict[str, Size] = {}
        self.graph, self.builder = graph, builder
        self.values: dict[str, Tensor] = {}
        #: As the builder's gain for the last node, if dynamic sizes turn out large.
        self.large_gain = 0.0
        self.unstored: set[str] = set()
        self._packed_constants: dict[str, PackedConstant] = {}
        self._inputs = {name: position for position, name in enumerate(graph.inputs)}
        self._weights = {name: position for position, name in enumerate(graph.constants)}
        self._outputs = set(graph.outputs)
        self._types = dict(graph.types)
        self._users: dict[str, list[int]] = {}
        self._measured: set[str] = set()
        layers = (i for i, node in enumerate(graph.nodes) if re.search("Conv|Pool", node.op_type))
        self._last_layer = max(layers, default=-1)
        for position, node in enumerate(graph.nodes):
            if self._reads(node) == Reads.SHAPE:
                self._measured.update(node.inputs)
            else:
                for name in {*node.inputs, *node.implicit_inputs} - {""}:
                    self._users.setdefault(name, []).append(position)

    def lower(self, node: Node) -> None:
        """Raises ``UnsupportedError``; the node's outputs then count as inputs."""
        b, opset = self.builder, self.graph.opsets.get(node.domain, 1)
        entry = OPERATORS.get((node.domain, node.op_type))
        if entry is None:
            raise UnsupportedError("the embedded compiler has no such operator")
        if not node.domain and not OLDEST_OPSET <= opset <= NEWEST_OPSET:
            raise UnsupportedError(f"opset {opset} is outside {OLDEST_OPSET} to {NEWEST_OPSET}")
        operation = self._operation(node, opset, entry)
        b.op_type, b.gain = node.op_type, _NODE_COST
        b.has_later_layers = node is not self.graph.nodes[self._last_layer]
        lowered = entry.lower(b, operation)
        results = [lowered] if isinstance(lowered, Tensor) else list(lowered)
        results += [None] * (len(node.outputs) - len(results))
        settled = {}
        for name, result in zip(node.outputs, results, strict=False):
            if name and result is None:
                raise UnsupportedError("an optional output is not supported")
            if name and result is not None:
                settled[name] = self._settle(name, result)
        self.values.update(settled)
        if node.op_type in _ORTS_LEAD and operation[0].dtype == DType.FLOAT32:
            # An epilogue finds its operand in the cache.
            is_epilogue = operation[0].is_view and b.follows_kernel(operation[0])
            b.expect_loss(operation[0], _ORTS_LEAD[node.op_type] - TIE * is_epilogue)
        counts = (tensor.count for tensor in (*operation.present, *settled.values()))
        growth = 1 if all(isinstance(count, int) for count in counts) else _GROWTH
        self.large_gain = _NODE_COST + (b.gain - _NODE_COST) * growth

    def _operation(self, node: Node, opset: int, entry: Operator) -> Operation:
        inputs: list[Tensor | None] = []
        packed = {}
        for position, name in enumerate(node.inputs):
            known = self.values.get(name) or self._types.get(name)
            if known and known.dtype not in entry.types:
                raise UnsupportedError(f"{known.dtype.label} is not supported")
            if known and known.dtype.is_packed:
                packed[position] = self._packed(name)
            inputs.append(self._tensor(name) if name and position not in packed else None)
        return Operation(
            node, opset, tuple(inputs), packed, not self._outputs.isdisjoint(node.outputs)
        )

    def _packed(self, name: str) -> PackedConstant:
        if name not in self._packed_constants:
            known = self._types[name]
            if name not in self._weights:
                raise UnsupportedError(f"{known.dtype.label} is supported only in constants")
            sizes = self.graph.constants[name].shape
            data = view(Buffer(DType.UINT8, sizes, weight=self._weights[name]), sizes)
            shape = cast(tuple[int, ...], known.shape)
            self._packed_constants[name] = PackedConstant(known.dtype, shape, data)
        return self._packed_constants[name]

    def decline(self, node: Node, inference: ShapeInference) -> dict[str, TensorType]:
        """Learn what can be learnt of the results of a node that stays on ORT."""
        if not any(name in self._users or name in self._measured for name in node.outputs):
            return {}
        read = list(values_read(node))
        given = {name: self._types[name] for name in read if name in self._types}
        given |= {name: self.type_of(name) for name in read if name in self.values}
        results = inference.results(node, given)
        self._types |= results
        return results

    def program(self) -> Program:
        outputs: dict[Buffer, Shape] = {}
        for name in self.graph.outputs:
            tensor = self.builder.dense(self._tensor(name))
            if not self._can_be_output(tensor) or tensor.buffer in outputs:
                tensor = self.builder.copy(tensor)
            outputs[tensor.buffer] = tensor.shape
        return Program(self.builder.steps, outputs)

    def type_of(self, name: str) -> TensorType:
        """What a region that takes this value as an input may rely on."""
        tensor = self.values[name]
        shape = tuple(size if isinstance(size, int) else None for size in tensor.shape)
        sizes = [] if tensor.dtype.is_float else tensor.known_sizes()
        known = tuple(size if isinstance(size, int) else None for size in sizes)
        return TensorType(tensor.dtype, shape, known if set(known) - {None} else None)

    @staticmethod
    def _can_be_output(tensor: Tensor) -> bool:
        buffer = tensor.buffer
        # The output is made when its buffer is first written, so its shape must be known by then.
        late = sym.atoms_in(tensor.shape) - sym.atoms_in(buffer.sizes)
        return (
            tensor.covers_buffer
            and buffer.input is None
            and buffer.weight is None
            and not any(atom.op == READ for atom in late)
        )

    def _tensor(self, name: str) -> Tensor:
        if name not in self.values:
            source = self._constant(name) if name in self._weights else self._input(name)
            self.values[name] = _folded(source)
        return self.builder.cheapest_form(self.values[name])

    def _constant(self, name: str) -> Tensor:
        array = self.graph.constants[name]
        buffer = Buffer(DType.of(array), array.shape, weight=self._weights[name])
        if is_structural(array):
            if array.dtype.kind == "i" and not array.any():
                return Tensor(array.shape, constant(buffer.dtype, 0))
            buffer.known = {
                i: constant(buffer.dtype, x) for i, x in enumerate(array.ravel().tolist())
            }
        return view(buffer, array.shape)

    def _input(self, name: str) -> Tensor:
        b, declared = self.builder, self._types.get(name)
        if declared is None:
            raise UnsupportedError("an input is not a tensor of a supported type")
        if declared.shape is None:
            raise UnsupportedError(UNKNOWN_RANK)
        dtype = declared.dtype
        position = self._inputs.setdefault(name, len(self._inputs))
        b.op_type = f"Input {position} of a compiled region"
        b.require_equal(sym.symbol(RANK, position), len(declared.shape), "ranks", argument=True)
        shape: list[Size] = []
        for axis, size in enumerate(declared.shape):
            actual = sym.symbol(DIM, position, axis, typical=declared.typical_shape[axis])
            if isinstance(size, int):
                shape.append(b.require_equal(actual, size, "sizes", argument=True))
            elif size in self._named_sizes:
                shape.append(b.require_equal(self._named_sizes[size], actual, "sizes"))
            elif check := self._equal_sizes.get(actual):
                b.emit(check)
                shape.append(check.values[1])
            else:
                self.dynamic_sizes.append(actual)
                shape.append(actual)
            if isinstance(size, str) and self.graph.has_proven_names:
                self._named_sizes.setdefault(size, shape[-1])
        buffer = Buffer(dtype, tuple(shape), input=position)
        for offset, element in enumerate(declared.elements or ()):
            if element is not None:
                buffer.known[offset] = constant(dtype, element)
        return view(buffer, shape)

    def _settle(self, name: str, tensor: Tensor) -> Tensor:
        """Store a result if leaving it as an expression would repeat work."""
        tensor = _folded(tensor)
        if name in self._outputs and tensor.is_view:
            # Later nodes read the copy that the output needs anyway, and follow its layout. Only
            # the layers of a network have a use for another.
            is_inner = min(self._users.get(name, [math.inf])) <= self._last_layer
            if tensor.buffer.input is not None or not is_inner:
                return self.builder.dense(tensor)
        if tensor.is_view or not tensor.expr.children:
            return tensor
        if name in self._outputs:
            return self.builder.dense(tensor)
        if _is_widened_view(tensor):
            return tensor
        # Index arithmetic is cheaper to repeat than to load.
        is_free = not loads(tensor.expr) and not tensor.expr.has_reduce and cost(tensor.expr) <= 4
        is_large = sum(1 for _ in walk(tensor.expr)) > _LARGEST_EXPRESSION
        if is_large:
            return self.builder.in_memory(tensor)
        if not (is_free or self._uses_meet(name)):
            return self.builder.shareable(tensor)
        if len(self._users.get(name, ())) > 1:
            self.builder.reused.add(tensor)
        if self._is_spared_a_store(name, tensor):
            self.builder.spared[tensor.expr] = storing_cost(tensor)
            self.builder.gain += storing_cost(tensor)
            if not self.builder.follows_kernel(tensor):
                self.unstored.add(name)
        return tensor

    def _is_spared_a_store(self, name: str, tensor: Tensor) -> bool:
        users = [self.graph.nodes[position] for position in self._users.get(name, ())]
        is_epilogue = self.builder.follows_kernel(tensor)
        # Before these it is stored after all, which is free only in a kernel's epilogue.
        storing = "Transpose" if is_epilogue else "Transpose|MatMul|Gemm|Scatter"
        return all(
            (user.domain, user.op_type) in OPERATORS and not re.search(storing, user.op_type)
            for user in users
        )

    def _uses_meet(self, name: str) -> bool:
        """Whether all uses of a value flow into one node, and so end up in one loop."""
        pending = list(self._users.get(name, ()))
        if len(pending) <= 1:
            return True
        for _ in range(_LOOKAHEAD):
            node = self.graph.nodes[heapq.heappop(pending)]
            if self._reads(node) != Reads.INLINE:
                return False
            if not pending:
                return True
            if self._outputs.intersection(node.outputs):
                return False
            users = (user for output in node.outputs for user in self._users.get(output, ()))
            pending = sorted({*pending, *users})
        return False

    @staticmethod
    def _reads(node: Node) -> Reads:
        entry = OPERATORS.get((node.domain, node.op_type))
        return entry.reads if entry else Reads.MEMORY


def lower_graph(
    region: Graph,
    target: Target,
    equal_sizes: Mapping[Size, Check] | None = None,
    settled: Mapping[Size, Size] | None = None,
) -> GraphLowering:
    """Lowers a graph whose nodes a survey has accepted."""
    lowering = GraphLowering(region, Builder(target), equal_sizes)
    lowering.builder.settled = settled or {}
    for node in region.nodes:
        try:
            lowering.lower(node)
        except UnsupportedError as reason:
            raise CompileError(f"{node.op_type}: {reason}") from None
    return lowering


def _is_widened_view(tensor: Tensor) -> bool:
    """Widening costs less than the loads that it saves, so such a value is never stored."""
    match tensor.expr:
        case Compute(op="cast", dtype=DType.FLOAT32, children=(Load(shift=None) as narrow,)):
            return narrow.dtype in HALVES
    return False


def _folded(tensor: Tensor) -> Tensor:
    """A tensor whose elements are all one known value needs no memory."""
    if isinstance(tensor.expr, Const | Scalar):
        return tensor
    if 0 in tensor.shape:
        return Tensor(tensor.shape, constant(tensor.dtype, 0))
    if all(node.buffer.known for node in walk(tensor.expr) if isinstance(node, Load)):
        first, *rest = set(tensor.elements() or [None])
        if first is not None and not rest:
            return Tensor(tensor.shape, first)
    return tensor
