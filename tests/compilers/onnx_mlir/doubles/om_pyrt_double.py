"""A double of om_pyrt. It runs the model that onnx-mlir was given, on ONNX Runtime.

With it, tests reach omep's rewrites, stages, guards and kernels where there is no onnx-mlir. It
makes the calls of the Custom operator itself, with the tensors of library_double.c.
"""

import ctypes
import itertools
from pathlib import Path

import numpy as np
import onnx

from omep.native.loader import load_library
from tests.support import ort_session


class _Tensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("shape", ctypes.c_int64 * 8), ("rank", ctypes.c_int64))


def _on_ort(model, nodes):
    graph, made = model.graph, [name for node in nodes for name in node.output if name]
    read = {name for node in nodes for name in node.input}.difference(made)
    known = {info.name: info for info in (*graph.input, *graph.value_info, *graph.output)}
    inputs = sorted(read & known.keys())
    part = onnx.helper.make_graph(
        nodes,
        "part",
        [known[name] for name in inputs],
        [known[name] for name in made],
        [constant for constant in graph.initializer if constant.name in read],
    )
    part = onnx.helper.make_model(part, opset_imports=model.opset_import, ir_version=10)
    session = ort_session(part, optimize=False)
    return lambda values: zip(made, session.run(None, {n: values[n] for n in inputs}), strict=True)


def _as_calls(adapter, nodes):
    def run(values):
        for node in nodes:
            operands = [np.asarray(values[name], order="C") for name in node.input]
            result = np.empty_like(operands[0])
            tensors = [_Tensor(x.ctypes.data, x.shape, x.ndim) for x in (result, *operands)]
            adapter[node.op_type](*map(ctypes.byref, tensors))
            yield node.output[0], result

    return run


class InferenceSession:
    def __init__(self, shared_lib_path, tag):
        folder = Path(shared_lib_path).parent
        model, adapter = onnx.load(folder / f"{tag}.onnx"), load_library(folder / "region.so")
        self._graph = model.graph
        self._parts = [
            _as_calls(adapter, list(nodes)) if domain else _on_ort(model, list(nodes))
            for domain, nodes in itertools.groupby(model.graph.node, lambda node: node.domain)
        ]

    def run(self, inputs):
        values = {one.name: onnx.numpy_helper.to_array(one) for one in self._graph.initializer}
        values.update(zip((info.name for info in self._graph.input), inputs, strict=True))
        try:
            for part in self._parts:
                values.update(part(values))
        except Exception:
            raise SystemError("a bad input got past the guard") from None
        return [values[info.name] for info in self._graph.output]
