"""Judging a model that rounds its activations, by how far that moves ORT's own answers.

One rounding that falls the other way changes all that follows. Two right engines then differ by a
thousandth after one 8-bit layer and by a tenth after thirty, so no fixed tolerance serves. A copy
of the model gets a little noise before each rounding, and its answers set the scale.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from omep.comparison.measures import TOLERANCE, disagreement
from omep.graph.model import Array

#: The most runs of the nudged copy for one comparison. A right answer seldom needs a second.
_DRAWS = 8
#: From this opset on, ORT has no kernel for RandomUniformLike.
_NO_RANDOM_KERNELS = 22

#: The nudges, as shares of each value. Where both engines round the same values to the same steps,
#: a nudge only has to tip those that lie near a half. Where they round differently, or only one
#: does, it has to be as large as the rounding itself.
_SAME_STEPS, _OWN_STEPS = 2**-9, 2**-6
#: For ``precision=int8``, which rounds the weights too, and in longer blocks.
_INT8_PRECISION = 2**-4
#: The last bits of a float32, which decide the sine of a phase in the tens of thousands.
_LAST_BITS = 2**-22
#: The tolerance and the nudge of each narrow float.
_HALVES = {TensorProto.FLOAT16: (1e-2, 2**-9), TensorProto.BFLOAT16: (5e-2, 2**-7)}

_QUANTIZERS = frozenset(
    {"QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}
)
_MATMULS = frozenset(
    {"MatMul", "FusedMatMul", "MatMulNBits", "Gemm", "FusedGemm", "Einsum", "Attention"}
    | {"Conv", "ConvTranspose"}
)
#: An operator from bytes to bytes is nudged through a scale, which is input 1 unless listed.
_SCALE_POSITIONS = {"QLinearConcat": 0, "QLinearWhere": 2}


def graphs_in(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    """The main graph, and the bodies at every depth."""
    graphs = [model.graph]
    for graph in graphs:
        graphs += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    return graphs


def _element_types(graph: onnx.GraphProto) -> Iterator[int]:
    yield from (value.type.tensor_type.elem_type for value in (*graph.input, *graph.output))
    yield from (tensor.data_type for tensor in graph.initializer)
    yield from (a.i for node in graph.node for a in node.attribute if a.name == "to")


def _nudge_for(node: onnx.NodeProto, dequantized: set[str], matmuls: float) -> tuple[int, float]:
    """Which input of the node to nudge, and by how much; by 0 if the node does not round."""
    if node.op_type in _QUANTIZERS:
        return 0, _SAME_STEPS
    if node.op_type in ("Sin", "Cos", "Tan"):
        return 0, _LAST_BITS
    if node.op_type.startswith("QLinear") or node.op_type == "QGemm":
        return _SCALE_POSITIONS.get(node.op_type, 1), _SAME_STEPS
    if any(a.name == "accuracy_level" and a.i == 4 for a in node.attribute):
        return 0, _OWN_STEPS
    # ORT turns a float MatMul with dequantized weights into MatMulNBits at accuracy level 4.
    is_matmul = node.op_type in ("MatMul", "Gemm")
    if is_matmul and node.input[1] in dequantized and node.input[0] not in dequantized:
        return 0, _OWN_STEPS
    return 0, matmuls if node.op_type in _MATMULS else 0.0


def _nudge(value: str, size: float, seed: int, opset: int) -> list[onnx.NodeProto]:
    """Nodes that multiply each element by fresh noise around 1. The last has the result."""
    nodes: list[onnx.NodeProto] = []

    def add(op_type: str, *inputs: str, **attributes: Any) -> str:
        output = f"omep/nudge/{seed}/{len(nodes)}"
        nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    if opset < _NO_RANDOM_KERNELS:
        noise = add("RandomUniformLike", value, low=1 - size, high=1 + size, seed=float(seed))
    else:
        # Dropout makes each element 0 or twice itself, which gives noise of the same variance.
        step = np.array([size / math.sqrt(3)], np.float32)
        steps = add("ConstantOfShape", add("Shape", value), value=numpy_helper.from_array(step))
        training = add("Constant", value=numpy_helper.from_array(np.array(True)))
        twice_or_not = add("Dropout", steps, add("Constant", value_float=0.5), training, seed=seed)
        noise = add("Add", twice_or_not, add("Constant", value_float=float(1 - step[0])))
        noise = add("CastLike", noise, value)
    add("Mul", value, noise)
    return nodes


def _insert_nudges(graphs: Sequence[onnx.GraphProto], matmuls: float, opset: int) -> bool:
    """Nudge what each rounding reads, and every matmul's input by ``matmuls``. False if none."""
    nodes = (node for graph in graphs for node in graph.node)
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    count = 0
    for graph in graphs:
        for index in reversed(range(len(graph.node))):
            node = graph.node[index]
            position, size = _nudge_for(node, dequantized, matmuls)
            if size:
                count += 1
                added = _nudge(node.input[position], size, count, opset)
                node.input[position] = added[-1].output[0]
                for one in reversed(added):
                    graph.node.insert(index, one)
    return count > 0


class Referee:
    """Decides whether answers for one model agree with ORT's. It takes the model over."""

    def __init__(self, model: onnx.ModelProto, precision: str, folder: Path | None = None) -> None:
        """``folder`` holds the model's external data."""
        graphs = graphs_in(model)
        types = {dtype for graph in graphs for dtype in _element_types(graph)}
        if precision == "bf16":
            types.add(TensorProto.BFLOAT16)
        halves = [limits for dtype, limits in _HALVES.items() if dtype in types]
        self.tolerance, matmuls = max(halves, default=(TOLERANCE, 0.0))
        if precision == "int8":
            matmuls = _INT8_PRECISION
        if all(one.domain not in ("", "ai.onnx") for one in model.opset_import):
            model.opset_import.append(helper.make_opsetid("", 17))
        opset = max(one.version for one in model.opset_import if one.domain in ("", "ai.onnx"))
        self._nudged_model = model if _insert_nudges(graphs, matmuls, opset) else None
        self._folder = folder
        self._failure = ""

    def disagreement(
        self, actual: Sequence[Any], expected: Sequence[Any], feeds: Mapping[str, Array]
    ) -> str | None:
        """How the first output that is wrong differs, or ``None``."""
        words = disagreement(actual, expected, self.tolerance, self.nudged_answers(feeds))
        return words and words + self._failure

    def nudged_answers(self, feeds: Mapping[str, Array]) -> Iterator[Sequence[Any]]:
        """ORT's outputs when the roundings fall other ways; none if nothing rounds."""
        for _ in range(_DRAWS if self._nudged_model else 0):
            try:
                yield self._session.run(None, feeds)
            except Exception as error:  # ORT's errors have no common base.
                self._failure = f" (the noise of its roundings could not be measured: {error})"
                return

    @functools.cached_property
    def _session(self) -> onnxruntime.InferenceSession:
        assert self._nudged_model is not None
        settings = onnxruntime.SessionOptions()
        settings.log_severity_level = 4
        # With one thread, it has no pool to fight the engines under test for the cores.
        settings.intra_op_num_threads = 1
        if self._folder:
            key = "session.model_external_initializers_file_folder_path"
            settings.add_session_config_entry(key, str(self._folder))
        model = self._nudged_model.SerializeToString()
        return onnxruntime.InferenceSession(
            model, settings, ["CPUExecutionProvider"], disabled_optimizers=["EliminateDropout"]
        )
