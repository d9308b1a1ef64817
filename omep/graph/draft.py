"""The graph that a rewrite is writing."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from omep.graph.model import Graph, Node, TensorType


class Draft:
    """Starts with the original's inputs, constants and types, and no nodes."""

    def __init__(self, original: Graph) -> None:
        self.original = original
        self.nodes: list[Node] = []
        self.types = dict(original.types)
        made = (name for node in original.nodes for name in node.outputs)
        self._names = {*original.inputs, *original.constants, *made}

    def new_value(self, like: str, known: TensorType | None) -> str:
        """A name that no value has yet."""
        name = f"{like}#{len(self._names)}"
        while name in self._names:
            name += "#"
        self._names.add(name)
        if known:
            self.types[name] = known
        return name

    def add(
        self,
        serves: Node,
        op_type: str,
        inputs: Iterable[str],
        output: str,
        domain: str = "",
        **attributes: Any,
    ) -> str:
        """Append a node, and return its output."""
        node = Node(op_type, tuple(inputs), (output,), attributes, domain, serves.name)
        self.nodes.append(replace(node, origin=serves.origin))
        return output

    def finish(self, outputs: Iterable[str]) -> Graph:
        return replace(
            self.original, nodes=tuple(self.nodes), outputs=tuple(outputs), types=self.types
        )
