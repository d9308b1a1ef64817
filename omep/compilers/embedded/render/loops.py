"""Prints one loop as a C function: an elementwise loop, a reduction or a kernel's epilogue.

The last axis runs through the lanes of a vector, and the others make up the rows. Every value
is a vector, computed in the outermost scope in which it is constant.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from omep.compilers.embedded.ir.arithmetic import own_cost
from omep.compilers.embedded.ir.expr import (
    Buffer,
    Compute,
    Const,
    Expr,
    Load,
    Reduce,
    Scalar,
    Strided,
    Tile,
    rewrite,
    walk,
)
from omep.compilers.embedded.ir.tensor import Tensor, is_flag
from omep.compilers.embedded.render.reductions import (
    STRIP_COLUMNS,
    Reduction,
    blocked_loop,
    needs_strips,
)
from omep.compilers.embedded.render.vocabulary import (
    element_type,
    indented,
    integer,
    literal,
    operation,
    splat,
    vector_loop,
    vector_type,
)
from omep.graph import symbolic as sym
from omep.graph.model import DType
from omep.graph.symbolic import Size

#: Bytes in a row for which a call of libc pays. Wider elements fill their vectors, and need more.
_LONG_COPY = 64

PARAMETERS = (
    "const omep_arg *args, void *tile, int64_t tile_row, "
    "int64_t row, int64_t row_end, int64_t first, int64_t end"
)


@dataclass(frozen=True)
class Address:
    buffer: Buffer
    offset: Size


@dataclass(frozen=True)
class LoopFunction:
    #: Sizes and addresses are arguments, so that equal layers give equal text.
    body: str
    arguments: tuple[Size | Address, ...]


@dataclass
class _Scope:
    parent: _Scope | None
    #: Whether a value changes within this scope.
    varies: Callable[[Expr], bool]
    #: A leaf's stride from lane to lane.
    lane_stride: Callable[[Strided], Size]
    #: Loop variables that a leaf's offset follows, beside the row's.
    follows_column: bool = False
    follows_reduction: bool = False
    lines: list[str] = field(default_factory=list)
    names: dict[Expr, str] = field(default_factory=dict)


def render_loop(value: Tensor, target: Tensor | None, lanes: int) -> LoopFunction:
    """Without a target, the result replaces the tile."""
    return _LoopWriter(value, target, lanes).function()


def takes_whole_rows(value: Tensor, lanes: int) -> bool:
    """Whether rows are so short that their width is best a constant, which spares a mask."""
    width = value.shape[-1]
    most = lanes if value.expr.has_reduce else 2 * lanes - 1
    return isinstance(width, int) and width <= most and Tile.AXIS not in value.expr.axes


class _LoopWriter:
    def __init__(self, value: Tensor, target: Tensor | None, lanes: int) -> None:
        self.value, self.target, self.lanes = value, target, lanes
        self.last = value.rank - 1
        self.arguments: dict[Size | Address, str] = {}
        self.count = 0
        #: What the target's row holds for now, so that later passes need not compute it again.
        self.stashed: Expr | None = None
        #: Where the results of the reductions down the current strip of columns are.
        self.strip_totals: dict[Expr, str] = {}

    def function(self) -> LoopFunction:
        row = _Scope(None, lambda _: True, lambda _: 0)
        columns = self.columns(row)
        start, advance = self.odometer()
        if self.target is None or Tile.AXIS in self.value.expr.axes:
            advance.append("tile = (f32 *)tile + tile_row;")
        elif takes_whole_rows(self.value, self.lanes):
            start.append(f"first = 0, end = {self.size(self.value.shape[-1])};")
        each_row = indented([*row.lines, *columns, *advance])
        lines = [*start, "for (; row < row_end; row++) {", *each_row, "}"]
        declarations = [
            f"{element_type(argument.buffer.dtype)} *const {name} = args[{position}].pointer;"
            if isinstance(argument, Address)
            else f"const int64_t {name} = args[{position}].size;"
            for position, (argument, name) in enumerate(self.arguments.items())
        ]
        return LoopFunction("\n".join(indented([*declarations, *lines])), tuple(self.arguments))

    def column_scope(self, row: _Scope) -> _Scope:
        return _Scope(
            row,
            lambda node: not node.axes.isdisjoint((self.last, Tile.AXIS)),
            lambda leaf: leaf.strides[self.last],
            follows_column=True,
        )

    def columns(self, row: _Scope) -> list[str]:
        """The loops over one row. What they share goes into the row's scope."""
        is_whole = sym.exact_quotient(self.value.shape[-1], self.lanes) is not None
        lines: list[str] = []
        for node in walk(self.value.expr):
            if isinstance(node, Reduce) and self.last not in node.axes:
                # It comes before the columns, for it may leave them a stash.
                self.emit(node, row)
            elif isinstance(node, Reduce) and needs_strips(node):
                scope = self.column_scope(row)
                reduction = self.reduction(node, scope)
                strip, self.strip_totals[node] = reduction.down_strip(scope.lines, is_whole)
                lines += strip
        scope = self.column_scope(row)
        store = self.store(self.emit(self.value.expr, scope), scope)
        if not lines:
            lines = vector_loop("column", "first", "end", is_whole, [*scope.lines, store])
            move = self.long_move(row)
            return [move, "else {", *indented(lines), "}"] if move else lines
        lines += vector_loop("column", "strip", "strip_end", is_whole, [*scope.lines, store])
        return blocked_loop("strip", "strip_end", "first", "end", STRIP_COLUMNS, lines)

    def long_move(self, row: _Scope) -> str | None:
        """If the loop only copies or fills: an ``if`` that leaves a long row to libc.

        A vector of bytes is narrower than a register, and libc knows the best way to move memory.
        """
        expr, width = self.value.expr, self.value.dtype.numpy.itemsize
        least = _LONG_COPY * width
        if not self.target or self.target.strides[-1] != 1:
            return None
        if sym.highest(self.value.shape[-1]) < least:
            return None
        if width == 1 and self.last not in expr.axes and Tile.AXIS not in expr.axes:
            call, source = "memset", f"{self.emit(expr, row)}[0]"
            source += " & 1" * (expr.dtype == DType.BOOL)
        elif isinstance(expr, Load) and expr.at.strides[-1] == 1:
            # Unlike memcpy, the oldest version of glibc's memmove suits itself to the CPU.
            call, source = "memmove", f"{self.address(expr, row)} + first"
            if expr.shift is not None:
                if not expr.shift.axes.isdisjoint((self.last, Tile.AXIS)):
                    return None
                source += f" + {self.emit(expr.shift, row)}[0]"
        else:
            return None
        to = f"{self.address(self.target.load, row)} + first"
        move = f"__builtin_{call}({to}, {source}, (end - first) * {width});"
        return f"if (end - first >= {least}) {move}"

    def odometer(self) -> tuple[list[str], list[str]]:
        """Code that finds the first row's indices, and code that steps to the next row's."""
        if self.last == 0:
            return [], []
        start, advance = ["int64_t i0 = row;"], "i0++;"
        for axis in range(1, self.last):
            size = self.size(self.value.shape[axis])
            start.insert(1, f"int64_t i{axis} = i0 % {size}; i0 /= {size};")
            advance = f"if (++i{axis} == {size}) {{ i{axis} = 0; {advance} }}"
        return start, [advance]

    def size(self, size: Size) -> str:
        if isinstance(size, int):
            return integer(size)
        return self.arguments.setdefault(size, f"s{len(self.arguments)}")

    def offset(self, leaf: Strided, scope: _Scope) -> str:
        """Of the first lane, without the leaf's own offset."""
        terms = [(f"i{axis}", leaf.strides[axis]) for axis in range(self.last)]
        terms += [("column", leaf.strides[self.last])] * scope.follows_column
        terms += [("r", leaf.inner)] * scope.follows_reduction
        products = [i if s == 1 else f"{i} * {self.size(s)}" for i, s in terms if s != 0]
        return " + ".join(products) or "0"

    def address(self, load: Load, scope: _Scope) -> str:
        base = Address(load.buffer, load.at.offset)
        name = self.arguments.setdefault(base, f"p{len(self.arguments)}")
        return f"{name} + {self.offset(load.at, scope)}"

    def define(self, dtype: DType, text: str, scope: _Scope) -> str:
        self.count += 1
        scope.lines.append(f"const {vector_type(dtype)} v{self.count} = {text};")
        return f"v{self.count}"

    def emit(self, node: Expr, scope: _Scope) -> str:
        while scope.parent and not scope.varies(node):
            scope = scope.parent
        if node not in scope.names:
            scope.names[node] = self.define(node.dtype, self.text(node, scope), scope)
        return scope.names[node]

    def text(self, node: Expr, scope: _Scope) -> str:
        if self.stashed and self.stashed is (self.unbound(node) if node.is_bound else node):
            return f"load_{element_type(node.dtype)}({self.stash_address(scope)}, n)"
        match node:
            case Const():
                return literal(node)
            case Scalar():
                return splat(node.dtype, self.size(node.size))
            case Tile():
                name = element_type(node.dtype)
                return f"load_{name}(({name} *)hidden(tile) + (column - first), n)"
            case Strided():
                start = f"({self.size(node.offset)} + {self.offset(node, scope)})"
                return f"{splat(DType.INT64, start)} + {self.lane_offsets(node, scope)}"
            case Load():
                text = self.load(node, scope)
                return f"TRUTH({text} != 0)" if node.dtype == DType.BOOL else text
            case Reduce():
                return self.strip_totals.get(node) or self.reduce(node, scope)
        assert isinstance(node, Compute)
        return operation(node, [self.emit(child, scope) for child in node.children])

    def lane_offsets(self, leaf: Strided, scope: _Scope) -> str:
        stride = splat(DType.INT64, self.size(scope.lane_stride(leaf)))
        return f"CONVERT(lane_numbers(), vi64) * {stride}"

    def load(self, node: Load, scope: _Scope) -> str:
        name, address = element_type(node.dtype), self.address(node, scope)
        stride = scope.lane_stride(node.at)
        if node.shift is not None:
            shift = self.emit(node.shift, scope)
            if self.differs_by_lane(node.shift, scope):
                return f"gather_{name}({address}, {shift} + {self.lane_offsets(node.at, scope)}, n)"
            address += f" + {shift}[0]"
        if stride == 0:
            return f"(v{name})*({address})"
        if stride == 1:
            return f"load_{name}({address}, n)"
        function = "load_or_splat" if is_flag(stride) else "load_strided"
        return f"{function}_{name}({address}, {self.size(stride)}, n)"

    def differs_by_lane(self, node: Expr, scope: _Scope) -> bool:
        if scope.follows_column:
            return not node.axes.isdisjoint((self.last, Tile.AXIS))
        return scope.follows_reduction and node.is_bound

    def store(self, result: str, scope: _Scope) -> str:
        name = element_type(self.value.dtype)
        if self.value.dtype == DType.BOOL:
            result = f"CONVERT({result} & 1, vu8)"
        if self.target is None:
            return f"store_{name}(({name} *)tile + (column - first), n, {result});"
        address, stride = self.address(self.target.load, scope), self.target.strides[-1]
        if self.value.shape[-1] == 1:
            return f"*({address}) = {result}[0];"
        if stride == 1:
            return f"store_{name}({address}, n, {result});"
        return f"store_strided_{name}({address}, {self.size(stride)}, n, {result});"

    def reduce(self, node: Reduce, scope: _Scope) -> str:
        """Along the lanes if the result is the same for the whole row, else down the columns."""
        reduction = self.reduction(node, scope)
        lines, total = reduction.down_columns() if scope.follows_column else reduction.along_lanes()
        scope.lines += lines
        return total

    def reduction(self, node: Reduce, scope: _Scope) -> Reduction:
        across = not scope.follows_column
        body = _Scope(
            scope,
            lambda child: child.is_bound,
            (lambda leaf: leaf.inner) if across else scope.lane_stride,
            follows_column=not across,
            follows_reduction=True,
        )
        term = self.emit(node.body, body)
        if across and (part := self.worth_stashing(node)):
            name, self.stashed = self.emit(part, body), self.unbound(part)
            body.lines.append(
                f"store_{element_type(part.dtype)}({self.stash_address(body)}, n, {name});"
            )
        self.count += 1
        extent = self.size(node.extent)
        return Reduction(node, f"v{self.count}", extent, body.lines, term, self.lanes)

    def unbound(self, body: Expr) -> Expr:
        """A reduction's body, as it reads with the column in place of the reduction's index."""

        def free(node: Expr) -> Expr | None:
            if isinstance(node, Strided) and node.is_bound:
                return Strided(node.offset, (*node.strides[:-1], node.inner), 0)
            return None if node.is_bound else node

        return rewrite(body, free)

    def worth_stashing(self, node: Reduce) -> Expr | None:
        """The largest part of the term that the result needs again, if it takes some work."""
        target = self.target
        if target is None or target.strides[-1] != 1:
            return None
        # A stash is read back only by passes over the whole row.
        nodes = set(walk(self.value.expr))
        reductions = [n for n in nodes if isinstance(n, Reduce)]
        if any(n.extent != self.value.shape[-1] or self.last in n.axes for n in reductions):
            return None
        for part in reversed([n for n in walk(node.body) if n.is_bound]):
            if part.dtype == self.value.dtype and (free := self.unbound(part)) in nodes:
                left = rewrite(free, lambda n: target.load if n is self.stashed else None)
                per_vector = [n for n in walk(left) if self.last in n.axes]
                work = sum(own_cost(n) + isinstance(n, Load) for n in per_vector)
                return part if work >= 3 else None
        return None

    def stash_address(self, scope: _Scope) -> str:
        assert self.target is not None
        address = self.address(self.target.load, scope)
        return address if scope.follows_column else f"{address} + r"
