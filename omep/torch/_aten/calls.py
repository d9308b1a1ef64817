"""Runs one ATen operator for a model file, which is not trusted."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omep.errors import OmepError
from omep.graph.model import Array
from omep.torch._aten import efficient_attention

_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
#: torch has no CPU kernels for these.
_OWN_KERNELS: dict[str, Any] = {
    "_scaled_dot_product_efficient_attention": efficient_attention.forward,
    "_scaled_dot_product_efficient_attention_backward": efficient_attention.backward,
}
#: Private operators, backward ones and factories that check their arguments, or whose arguments
#: ``_check_attention`` checks. The others of these kinds trust their caller.
_ALSO_ALLOWED = frozenset(
    {
        *(_ATTENTION, f"{_ATTENTION}_backward", "_softmax", "_log_softmax"),
        *("_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "avg_pool2d_backward"),
        *("embedding_backward", "embedding_dense_backward", "diagonal_backward"),
        *_OWN_KERNELS,
        *("arange", "eye", "full", "linspace", "ones", "zeros", "scalar_tensor"),
    }
)
#: Names of operators that skip checks, return uninitialised memory, or take opaque handles.
_UNSAFE_NAME = re.compile(
    r"^_|^set$|backward|unsafe|empty|resize|sparse|mkldnn|cudnn|miopen|fbgemm|quantize|thnn"
)
_ARGUMENT_TYPE = re.compile(
    r"(Optional\[)?(Tensor|int|float|bool|number|str|Device|List\[(int|float|bool)\])\]?"
)


class AtenCall:
    """Arguments are the node's inputs in the schema's order, or attributes of the same name."""

    def __init__(self, name: str, overload: str, attributes: Mapping[str, Any]) -> None:
        name = name.removeprefix("aten::")
        self._operator = _find_operator(name, overload)
        self._kernel = _OWN_KERNELS.get(name, self._operator)
        self._attributes = attributes
        self._arguments = [
            argument
            for argument in self._operator._schema.arguments
            if argument.name not in attributes
        ]

    def check_inputs(self, present: Sequence[bool]) -> None:
        """Raise unless inputs in these places make a whole call."""
        if len(present) > len(self._arguments):
            raise OmepError(f"{self._operator._schema} cannot take {len(present)} inputs")
        for index, argument in enumerate(self._arguments):
            optional = argument.has_default_value() or isinstance(argument.type, torch.OptionalType)
            # The backward pass's schema demands a bias even of attention that had none.
            optional |= argument.name == "attn_bias"
            if not optional and not (index < len(present) and present[index]):
                raise OmepError(f"{self._operator._schema} lacks an input for {argument.name!r}")

    def on_shapes(self, inputs: Sequence[Tensor | None]) -> list[Tensor]:
        """Results with types and shapes, but no data."""
        return self(
            [
                value.to("meta") if value is not None and "Tensor" in str(argument.type) else value
                for value, argument in zip(inputs, self._arguments, strict=False)
            ]
        )

    def __call__(self, inputs: Sequence[Array | Tensor | None]) -> list[Tensor]:
        positional, keywords = [], {}
        given = dict(zip((argument.name for argument in self._arguments), inputs, strict=False))
        for argument in self._operator._schema.arguments:
            value = given.get(argument.name)
            if value is not None:
                value = _convert(value, argument)
            elif argument.name in self._attributes:
                value = self._attributes[argument.name]
            else:
                value = argument.default_value
            if argument.kwarg_only:
                keywords[argument.name] = value
            else:
                positional.append(value)
        if self._operator.name().startswith(f"aten::{_ATTENTION}"):
            _check_attention(*(value for value in positional if isinstance(value, Tensor)))
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            results = self._kernel(*positional, **keywords)
        return [results] if isinstance(results, Tensor) else list(results)


def _find_operator(name: str, overload: str) -> Any:
    full_name = f"aten::{name}.{overload}".removesuffix(".")
    try:
        schema = torch._C._get_schema(f"aten::{name}", "" if overload == "default" else overload)
        operator = getattr(getattr(torch.ops.aten, name), overload or "default")
    except (RuntimeError, AttributeError):
        raise OmepError(f"torch has no operator {full_name!r}") from None
    if reason := _why_not_allowed(name, schema, operator):
        raise OmepError(f"An ATen node may not call {full_name!r}: {reason}.")
    return operator


def _why_not_allowed(name: str, schema: Any, operator: Any) -> str | None:
    types = [str(argument.type) for argument in schema.arguments]
    if schema.is_mutable:
        return "it writes to its arguments"
    if not schema.returns or any(
        str(r.type) not in ("Tensor", "List[Tensor]") for r in schema.returns
    ):
        return "it does not return tensors"
    if name not in _ALSO_ALLOWED:
        if "Tensor" not in types or not torch._C._dispatch_has_kernel(operator.name()):
            return "it is no operator on tensors"
        if _UNSAFE_NAME.search(name):
            return "it does not check its arguments"
    for argument, kind in zip(schema.arguments, types, strict=True):
        if not _ARGUMENT_TYPE.fullmatch(kind) and not argument.has_default_value():
            return f"no input can carry its argument {argument.name!r}, a {kind}"
    return None


def _convert(value: Any, argument: Any) -> Any:
    kind = str(argument.type).removeprefix("Optional[")
    if kind.startswith("Tensor"):
        tensor = value if isinstance(value, Tensor) else _view(value)
        # The norms update these, though their schemas do not say so.
        return tensor.clone() if argument.name.startswith("running_") else tensor
    if kind.startswith("List"):
        items = value.reshape(-1).tolist()
        return [bool(item) for item in items] if "bool" in kind else items
    return bool(value.item()) if kind.startswith("bool") else value.item()


def _view(array: Array) -> Tensor:
    """No copy. The array is read-only, which torch would warn of, but no operator here writes."""
    if array.size == 0 or not array.flags.aligned:
        return torch.from_numpy(array.copy())
    memory = (ctypes.c_char * array.nbytes).from_address(array.ctypes.data)
    return torch.from_numpy(np.frombuffer(memoryview(memory), array.dtype).reshape(array.shape))


def _check_attention(*tensors: Tensor) -> None:
    """torch's kernels read out of bounds unless these shapes agree."""
    backward = len(tensors) > 3
    query, key, value = tensors[1:4] if backward else tensors
    fits = (
        query.dim() == key.dim() == 4
        and key.shape == value.shape
        and (query.shape[0], query.shape[3]) == (key.shape[0], key.shape[3])
        and key.numel() > 0
        and query.numel() > 0
        and query.shape[1] % key.shape[1] == 0
    )
    if backward:
        grad, out, logsumexp = tensors[0], tensors[4], tensors[5]
        fits = (
            fits and grad.shape == out.shape == query.shape and logsumexp.shape == query.shape[:3]
        )
    if not fits:
        raise ValueError(f"attention cannot take the shapes {[list(t.shape) for t in tensors]}")
