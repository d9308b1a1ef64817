"""A graph with its feeds, and the model that several of them make together."""

from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper, numpy_helper


@dataclass(frozen=True)
class Value:
    name: str
    #: What it holds under each feed; ``None`` where ORT has raised by then.
    arrays: tuple
    #: The shape that it is declared with, should it be an input.
    declared: tuple
    is_constant: bool = False
    #: Whether every engine must get the same bits, so that a step function may follow.
    is_exact: bool = True

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def sizes(self):
        """For each axis, its size under each feed."""
        shapes = [(self.arrays[0] if a is None else a).shape for a in self.arrays]
        return [np.array(sizes) for sizes in zip(*shapes, strict=True)]

    def always(self, holds):
        with np.errstate(all="ignore"):
            return all(np.all(holds(array)) for array in self.arrays if array is not None)


@dataclass(frozen=True)
class Case:
    seed: int
    opset: int
    nodes: tuple
    values: dict
    outputs: tuple
    #: Which of the values' feeds are run.
    feeds: tuple
    #: An encoder's masks, by sequence and token. Each has 1 for the tokens that some layer sees.
    masks: tuple = ()

    def sources(self):
        made = {name for node in self.nodes for name in node.output}
        read = dict.fromkeys(name for node in self.nodes for name in node.input if name)
        return [self.values[name] for name in read if name not in made]

    def feed(self, number):
        return {v.name: v.arrays[number] for v in self.sources() if not v.is_constant}

    def with_outputs(self, outputs):
        """Without the nodes that they do not need."""
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                nodes.insert(0, node)
                needed.update(node.input)
        return replace(self, nodes=tuple(nodes), outputs=tuple(outputs))

    def __str__(self):
        lines = []
        for value in self.sources():
            arrays = [value.arrays[n] for n in ([0] if value.is_constant else self.feeds)]
            shown = [a.tolist() if 0 < a.size <= 6 else f"shape {a.shape}" for a in arrays]
            kind = "constant" if value.is_constant else f"input {list(value.declared)}"
            lines.append(f"{value.name}: {value.dtype} {kind} = {', '.join(map(str, shown))}")
        lines += (helper.printable_node(node).replace("%", "") for node in self.nodes)
        lines.append(f"outputs {', '.join(self.outputs)}; opset {self.opset}")
        return "\n".join(lines).replace(f"g{self.seed}_", "")


def make_model(nodes, sources, outputs, opset):
    inputs = [
        helper.make_tensor_value_info(v.name, helper.np_dtype_to_tensor_dtype(v.dtype), v.declared)
        for v in sources
        if not v.is_constant
    ]
    constants = [numpy_helper.from_array(v.arrays[0], v.name) for v in sources if v.is_constant]
    results = [onnx.ValueInfoProto(name=name) for name in outputs]
    graph = helper.make_graph(nodes, "random", inputs, results, constants)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def model_of(*cases):
    """Side by side, so that one run of the C compiler serves them all."""
    return make_model(
        [node for case in cases for node in case.nodes],
        [value for case in cases for value in case.sources()],
        [name for case in cases for name in case.outputs],
        cases[0].opset,
    )
