"""Recurrent layers."""

from __future__ import annotations

from omep.compilers.onnx_mlir.program import StagedValue
from omep.compilers.onnx_mlir.site import FLOAT32, Site, refuse_if, takes
from omep.graph import symbolic as sym

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


@takes("RNN GRU LSTM", FLOAT32, limits="constant weights; time first; no lengths and no clip")
def recurrent(site: Site) -> list[StagedValue | None]:
    site.only("layout", 0)
    site.only("clip", None)
    site.only("input_forget", 0)
    refuse_if(site.optional(4), "omep cannot check onnx-mlir's use of sequence lengths")
    refuse_if(site[0].rank != 3, "the input's rank is not 3")
    steps, batch, features = site[0].shape
    hidden = site.attributes["hidden_size"] = site.array(2, "weights").shape[-1]
    ways = 2 if site.get("direction") == "bidirectional" else 1
    gates = _GATES[site.op_type] * hidden
    weights = {1: [gates, features], 2: [gates, hidden], 3: [2 * gates], 7: [3 * hidden]}
    for position, shape in weights.items():
        if site.optional(position) is not None:
            site.array(position, "weights")
            site.require_shape(position, [ways, *shape], "tensor of weights")
    state = [ways, batch, hidden]
    site.require_shape(5, state, "initial state")
    site.require_shape(6, state, "initial cell")
    site.guard.limit(sym.less(0, steps * batch), "run over an empty sequence")
    dtype = site[0].dtype
    return site.outputs((dtype, [steps, *state]), (dtype, state), (dtype, state))
