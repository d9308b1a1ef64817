"""What torch's tracing recorded about a value, read without adding a guard."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

HALF_DTYPES = frozenset({torch.float16, torch.bfloat16})
#: ONNX Runtime has few CPU kernels for other types, and none that beats torch's.
COMPILED_DTYPES = (
    frozenset(
        {torch.float32, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool}
    )
    | HALF_DTYPES
)
SCALAR_TYPES = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)

#: Axes from the outermost in memory to the innermost; ``None`` for row-major.
AxisOrder = tuple[int, ...] | None


def value_of(node: fx.Node) -> Any:
    return node.meta.get("val")


def is_scalar(node: fx.Node) -> bool:
    return isinstance(value_of(node), SCALAR_TYPES)


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def expression(size: Any) -> Any:
    """A plain number if the size is fixed, else its formula, which compares without a guard."""
    if isinstance(size, int | float):
        return size
    formula = size.node.expr
    return int(formula) if formula.is_Integer else formula


@functools.lru_cache(maxsize=4096, typed=True)
def formula_text(formula: Any) -> str:
    """A size as text. sympy prints slowly, and a graph has few distinct sizes."""
    return str(formula)


def shape_of(value: fx.Node | torch.Tensor) -> list[Any]:
    tensor = value_of(value) if isinstance(value, fx.Node) else value
    return [expression(size) for size in tensor.shape]


def is_size(value: Any) -> bool:
    """Whether a scalar is an integer that is never negative."""
    if isinstance(value, torch.SymInt):
        return bool(value.node.shape_env.bound_sympy(value.node.expr).lower >= 0)
    return type(value) is int and value >= 0


def unsupported_tensor(tensor: torch.Tensor) -> str | None:
    """Why compiled code cannot hold a tensor like this one."""
    if tensor.device.type != "cpu":
        return f"a tensor is on the {tensor.device.type} device"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "a tensor is not dense"
    if tensor.dtype not in COMPILED_DTYPES:
        return f"{tensor.dtype} is left to torch"
    if tensor.is_neg() or tensor._is_zerotensor():
        return "a tensor's values are not in its memory"
    return None


def axis_order(tensor: torch.Tensor) -> AxisOrder:
    """The permutation that makes a transposed or channels-last tensor row-major."""
    sizes, strides = _hints(tensor.shape), _hints(tensor.stride())
    if sizes is None or strides is None or _is_row_major(sizes, strides, range(len(sizes))):
        return None
    order = tuple(sorted(range(len(sizes)), key=lambda axis: -strides[axis]))
    return order if _is_row_major(sizes, strides, order) else None


def fills_its_storage(tensor: torch.Tensor) -> bool:
    """Whether a fresh buffer in ``axis_order`` has the tensor's strides and offset."""
    sizes, strides = _hints(tensor.shape), _hints(tensor.stride())
    if sizes is None or strides is None or expression(tensor.storage_offset()) != 0:
        return False
    return _is_row_major(sizes, strides, axis_order(tensor) or range(len(sizes)))


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def _hints(numbers: Sequence[Any]) -> list[int] | None:
    hints = [number if isinstance(number, int) else number.node.hint for number in numbers]
    return None if None in hints else hints


def _is_row_major(sizes: list[int], strides: list[int], order: Sequence[int]) -> bool:
    step = 1
    for axis in reversed(order):
        if sizes[axis] != 1 and strides[axis] != step:
            return False
        step *= sizes[axis]
    return True
