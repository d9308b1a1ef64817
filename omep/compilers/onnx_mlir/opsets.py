"""Bringing a node of any opset to the one that onnx-mlir knows best.

onnx-mlir reads most old operators as if they were new, which changes the meaning of some.
"""

from __future__ import annotations

import functools

import numpy as np
import onnx

from omep.compilers.onnx_mlir.program import StagedValue
from omep.compilers.onnx_mlir.site import TABLE, Site, refuse_if
from omep.graph.model import DType

#: What onnx-mlir is given.
TARGET_OPSET = 22
#: Up to here, operators have only gained types and attributes since, which are refused.
NEWEST_OPSET = 27

#: Attributes that later became inputs, and their positions.
_BECAME_INPUTS = {
    "Squeeze": {"axes": 1},
    "Unsqueeze": {"axes": 1},
    "Split": {"split": 1},
    "Slice": {"starts": 1, "ends": 2, "axes": 3},
    "TopK": {"k": 1},
    "Pad": {"pads": 1, "value": 2},
    "Clip": {"min": 1, "max": 2},
}
RENAMED = {"Upsample": "Resize", "Scatter": "ScatterElements"}
#: Attributes that do not matter to the types that are taken.
_IGNORED = {"Dropout": "ratio", "Cast": "round_mode", "CastLike": "round_mode"}


@functools.cache
def _definition(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None


def convert(site: Site, opset: int) -> list[StagedValue | None]:
    """Give the node to its rule, in the target opset's form."""
    own, op_type = _definition(site.op_type, opset), RENAMED.get(site.op_type, site.op_type)
    # The rule of an operator that is newer than the target replaces it with older ones.
    row, target = TABLE.get(op_type), _definition(op_type, TARGET_OPSET) or own
    refuse_if(row is None, f"onnx-mlir does not support {op_type}")
    assert row is not None
    is_new = own is None or own.since_version > NEWEST_OPSET
    refuse_if(is_new or opset < row.since, f"onnx-mlir does not support {op_type} of opset {opset}")
    assert target is not None
    dtype = site[row.typed_input].dtype
    refuse_if(dtype not in row.types, f"onnx-mlir does not support {op_type} on {dtype.numpy}")
    site.op_type = op_type
    _update(site, opset)
    for name, value in site.attributes.items():
        is_known = name in target.attributes and value is not None
        refuse_if(not is_known, f"onnx-mlir does not support the attribute {name}")
    if opset < 13 and op_type in ("Softmax", "LogSoftmax", "Hardmax"):
        return [_over_trailing_axes(site)]
    result = row.rule(site)
    return [result] if isinstance(result, StagedValue) else list(result)


def _update(site: Site, opset: int) -> None:
    attributes = site.attributes
    attributes.pop(_IGNORED.get(site.op_type, ""), None)
    moved = {"axes": 1} if site.op_type.startswith("Reduce") else _BECAME_INPUTS.get(site.op_type)
    for name, position in (moved or {}).items():
        if name in attributes:
            value = attributes.pop(name)
            if isinstance(value, float):
                site[position] = site.literal(value, site[0].dtype)
            else:
                site[position] = site.literal(np.atleast_1d(value))
    if site.op_type == "Clip" and opset < 11:
        most = np.finfo(np.float32).max
        for position, bound in ((1, -most), (2, most)):
            site[position] = site.optional(position) or site.literal(bound, site[0].dtype)
    if site.op_type == "BatchNormalization" and attributes.get("spatial") == 1:
        del attributes["spatial"]
    if site.op_type == "GridSample" and "mode" in attributes:
        attributes["mode"] = attributes["mode"].removeprefix("bi")
    if site.op_type == "Resize" and opset < 11:
        if "scales" in attributes:
            site[1] = site.literal(attributes.pop("scales"), DType.FLOAT32)
        refuse_if((site.array(1, "scales") < 1).any(), "old opsets shrink images differently")
        site.inputs = [site[0], None, site[1]]
        attributes.update(coordinate_transformation_mode="asymmetric", nearest_mode="floor")


def _over_trailing_axes(site: Site) -> StagedValue:
    x, axis = site[0], site.own_axis(1)
    if axis == x.rank - 1:
        return site.emit(site.op_type, x, axis=axis)
    rows = site.emit(site.op_type, site.emit("Flatten", x, axis=axis), axis=1)
    return site.emit("Reshape", rows, site.emit("Shape", x), allowzero=1)
