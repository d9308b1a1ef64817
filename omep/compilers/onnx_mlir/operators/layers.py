"""Normalisations and recurrent layers."""

from __future__ import annotations

from omep.compilers.onnx_mlir.program import Value
from omep.compilers.onnx_mlir.site import FLOAT32, FLOATS, Site, refuse_if, takes

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def _require_channels(site: Site, least_rank: int) -> None:
    x = site[0]
    refuse_if(x.rank < least_rank, "the input has too few axes")
    for position in range(1, len(site.inputs)):
        site.require_shape(position, [x.shape[1]], "vector for the channels")
    refuse_if(any(value.dtype != x.dtype for value in site.present), "the types differ")


@takes("BatchNormalization", FLOATS, limits="no training")
def batch_normalisation(site: Site) -> Value:
    site.only("training_mode", 0)
    site.attributes.pop("training_mode", None)
    _require_channels(site, 2)
    return site.output(site[0].shape)


@takes("InstanceNormalization LRN", FLOAT32)
def instance_normalisation(site: Site) -> Value:
    _require_channels(site, 3)
    return site.output(site[0].shape)


@takes("GroupNormalization", FLOAT32, since=21, limits="a fixed number of channels")
def group_normalisation(site: Site) -> Value:
    """Spelled out, because onnx-mlir's own reads past the scale."""
    _require_channels(site, 3)
    x, groups, emit = site[0], site.get("num_groups"), site.emit
    channels = site.static(x.shape[1], "number of channels")
    refuse_if(groups < 1 or channels % groups, "the groups do not divide the channels")
    grouped = emit("Reshape", x, site.literal([0, groups, -1]))
    ones, zeros = (site.literal([number] * groups, x.dtype) for number in (1, 0))
    epsilon = site.get("epsilon", 1e-5)
    normalised = emit("InstanceNormalization", grouped, ones, zeros, epsilon=epsilon)
    column = site.literal([channels] + [1] * (x.rank - 2))
    scale, bias = (emit("Reshape", site[position], column) for position in (1, 2))
    return emit("Add", emit("Mul", emit("Reshape", normalised, emit("Shape", x)), scale), bias)


@takes("LayerNormalization", FLOAT32, limits="the scale and bias span the normalised axes")
def layer_normalisation(site: Site) -> list[Value | None]:
    site.only("stash_type", 1)
    x, axis = site[0], site.own_axis(-1)
    for size, own in zip(reversed(x.shape), reversed(site[1].shape), strict=False):
        is_broadcast = not site.guard.same(size, own) and site.guard.same(own, 1)
        refuse_if(is_broadcast, "the scale is broadcast")
    site.require_shape(1, x.shape[axis:], "scale")
    site.require_shape(2, x.shape[axis:], "bias")
    statistic = (x.dtype, [*x.shape[:axis], *[1] * (x.rank - axis)])
    return site.outputs((x.dtype, x.shape), statistic, statistic)


@takes("RMSNormalization", FLOAT32, since=23)
def root_mean_square_normalisation(site: Site) -> Value:
    """onnx-mlir recognises these nodes, and fuses them."""
    site.only("stash_type", 1)
    x, emit = site[0], site.emit
    refuse_if(site[1].dtype != x.dtype, "the types differ")
    mean = emit("ReduceMean", emit("Mul", x, x), site.literal(range(site.own_axis(-1), x.rank)))
    root = emit("Sqrt", emit("Add", mean, site.literal(site.get("epsilon", 1e-5), x.dtype)))
    return emit("Mul", emit("Div", x, root), site[1])


@takes("RNN GRU LSTM", FLOAT32, limits="constant weights; time first; no lengths and no clip")
def recurrent(site: Site) -> list[Value | None]:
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
    site.guard.limit(
        site.guard.less(0, site.guard.times(steps, batch)), "run over an empty sequence"
    )
    dtype = site[0].dtype
    return site.outputs((dtype, [steps, *state]), (dtype, state), (dtype, state))
