import operator
import sys

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from omep.torch._export.partition import Segmentation


def test_chains_of_views_and_sizes_longer_than_the_recursion_limit():
    def shallow(x):
        y, size = (x + 1).t(), x.shape[0] + 1
        return y, y * size

    graph = make_fx(shallow, tracing_mode="symbolic")(torch.ones(2, 2)).graph
    for target in (torch.ops.aten.t.default, operator.add):
        (last,) = graph.find_nodes(op="call_function", target=target)
        for _ in range(sys.getrecursionlimit()):
            with graph.inserting_before(last):
                last.update_arg(0, graph.node_copy(last))
    partition = Segmentation(graph, ())
    (segment,) = partition.segments
    assert len(segment.graph.nodes) > 2 * sys.getrecursionlimit()
    assert len(partition.driver(print).nodes) > sys.getrecursionlimit()
