"""Puts onnx-mlir's Custom operator in the place of each group of heavy nodes.

The nodes have been through their own rules by then, so the guard checks them and knows the shape
of their result. What those rules emitted is dropped, for nothing reads it.
"""

from __future__ import annotations

from collections.abc import Callable, MutableMapping
from dataclasses import replace

from omep.compilers.onnx_mlir.calls import channels_last
from omep.compilers.onnx_mlir.calls.patterns import WINDOWS, find_groups
from omep.compilers.onnx_mlir.program import KernelCall, StagedProgram, StagedValue
from omep.compilers.onnx_mlir.site import Site
from omep.graph.links import Links
from omep.graph.model import Graph, Node

#: Kernels for fewer channels than a vector has lanes work in ONNX's own layout.
_FEWEST_CHANNELS = 8


class CallStager:
    def __init__(
        self,
        region: Graph,
        program: StagedProgram,
        values: MutableMapping[str, StagedValue],
        has_kernels: Callable[[Graph], bool],
    ) -> None:
        self._links, self._program, self._values = Links(region), program, values
        self._has_kernels = has_kernels
        self._constants = {name: position for position, name in enumerate(region.constants)}
        self._groups = {group[-1]: group for group in find_groups(self._links)}
        nodes = (region.nodes[one] for group in self._groups.values() for one in group[:-1])
        #: Values inside the groups, which are never stored.
        self.hidden = {name for node in nodes for name in node.outputs}

    def after(self, position: int) -> None:
        """If this node ends a group that the kernels can take, make its result a call's."""
        if not (group := self._groups.get(position)):
            return
        name = self._links.graph.nodes[position].outputs[0]
        result, is_last = self._values[name], self._ends_channels_last(group)
        graph, inputs = self._graph_of(group, is_last)
        if not self._has_kernels(graph):
            return
        order = channels_last.to_last(result.rank) if is_last else range(result.rank)
        constants = tuple(self._constants[name.removeprefix(":")] for name in graph.constants)
        call = KernelCall(graph, constants, tuple(map(self._links.op_type, group)))
        made = self._program.call(call, inputs, result.dtype, [result.shape[i] for i in order])
        site = Site(self._program, "Transpose", [])
        self._values[name] = channels_last.image_of(site, made) if is_last else made

    def _ends_channels_last(self, group: tuple[int, ...]) -> bool:
        links = self._links
        if not WINDOWS.intersection(map(links.op_type, group)):
            return False
        channels = self._values[links.graph.nodes[group[-1]].outputs[0]].shape[1]
        channels = self._program.guard.resolve(channels)
        is_wide = isinstance(channels, int) and channels >= _FEWEST_CHANNELS
        readers = set(map(links.op_type, links.after[group[-1]]))
        return is_wide and bool(readers & (WINDOWS | channels_last.ANY_LAYOUT))

    def _graph_of(self, group: tuple[int, ...], is_last: bool) -> tuple[Graph, list[StagedValue]]:
        """The group as a graph that takes and makes images as they lie, and its inputs' values."""
        cut = self._links.cut(group, {})
        # The region's own names could collide with new ones, so each kind gets a prefix.
        inputs, nodes = {}, []
        for name in cut.inputs:
            value = self._values[name]
            if value.channels_last:
                inputs[f"last:{name}"] = value.channels_last
                nodes.append(
                    _transpose(f"last:{name}", f":{name}", channels_last.to_first(value.rank))
                )
            else:
                inputs[f":{name}"] = value
        nodes += map(_prefixed, cut.nodes)
        output = nodes[-1].outputs[0]
        if is_last:
            rank = self._values[cut.nodes[-1].outputs[0]].rank
            nodes.append(_transpose(output, output := "result", channels_last.to_last(rank)))
        constants = {f":{name}": array for name, array in cut.constants.items()}
        types = dict(zip(inputs, self._program.declared_types(inputs.values()), strict=True))
        types |= {f":{name}": self._program.type_of(self._values[name]) for name in cut.constants}
        graph = Graph(tuple(nodes), tuple(inputs), (output,), types, constants, cut.opsets)
        return replace(graph, has_proven_names=True), list(inputs.values())


def _prefixed(node: Node) -> Node:
    inputs, outputs = (
        tuple(name and f":{name}" for name in names) for names in (node.inputs, node.outputs)
    )
    return replace(node, inputs=inputs, outputs=outputs)


def _transpose(source: str, result: str, order: tuple[int, ...]) -> Node:
    return Node("Transpose", (source,), (result,), {"perm": order})
