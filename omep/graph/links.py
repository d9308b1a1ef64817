"""Who feeds whom in a graph, and cutting a region out of it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from omep.graph.model import Graph, Node, TensorType


def values_read(node: Node) -> Iterator[str]:
    return (name for name in (*node.inputs, *node.implicit_inputs) if name)


class Links:
    """Nodes are named by their positions. What a node's bodies read counts as its input."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.outputs = frozenset(graph.outputs)
        self.producer = {
            name: index for index, node in enumerate(graph.nodes) for name in node.outputs if name
        }
        self.readers: dict[str, list[int]] = {}
        self.before: list[list[int]] = []
        self.after: list[list[int]] = [[] for _ in graph.nodes]
        for index, node in enumerate(graph.nodes):
            names = dict.fromkeys(values_read(node))
            for name in names:
                self.readers.setdefault(name, []).append(index)
            producers = dict.fromkeys(self.producer[n] for n in names if n in self.producer)
            self.before.append(list(producers))
            for producer in producers:
                self.after[producer].append(index)

    def op_type(self, index: int) -> str:
        return self.graph.nodes[index].op_type

    def boundary(self, positions: Sequence[int]) -> tuple[list[str], list[str]]:
        """What the nodes read from outside, constants too, and what the outside reads of them."""
        inside = set(positions)
        nodes = [self.graph.nodes[index] for index in positions]
        read = dict.fromkeys(name for node in nodes for name in values_read(node))
        inputs = [name for name in read if self.producer.get(name) not in inside]
        outputs = [
            name
            for node in nodes
            for name in node.outputs
            if name in self.outputs or not inside.issuperset(self.readers.get(name, ()))
        ]
        return inputs, outputs

    def cut(self, positions: Sequence[int], types: Mapping[str, TensorType]) -> Graph:
        """The nodes as a graph. Inputs and constants are in the order of their first use."""
        read, outputs = self.boundary(positions)
        nodes = tuple(self.graph.nodes[index] for index in positions)
        constants = self.graph.constants
        names = (*read, *(name for node in nodes for name in node.outputs))
        return Graph(
            nodes,
            tuple(name for name in read if name not in constants),
            tuple(outputs),
            {name: types[name] for name in names if name in types},
            {name: constants[name] for name in read if name in constants},
            self.graph.opsets,
            is_inner=not set(positions).issuperset(
                reader for name in outputs for reader in self.readers.get(name, ())
            ),
        )


def bodies(node: Node) -> Iterator[Graph]:
    return (value for value in node.attributes.values() if isinstance(value, Graph))
