"""Graphs that are slower than ORT in their plainest form, and worth compiling in a better one."""

import pytest

from omep.compilers.embedded.pipeline import survey
from omep.compilers.embedded.target import Target
from omep.graph.links import Links
from omep.graph.onnx_io import from_model
from omep.native.cpu import named_cpu
from omep.options import parse_options
from omep.partition.placement import partition
from tests.compilers.embedded.expressions import Model, calls, dynamic, fed, number, op
from tests.support import random

MASKS = fed(random(1, 50, 384) > 0, random(2, 9, 384) > 0)
NARROW = op("Conv", dynamic((7, 32, 112, 5)), random(32, 1, 1, 3), group=32, strides=[2, 1])


@pytest.mark.parametrize(
    ("result", "kernel", "count"),
    [
        # One loop checks the index, and one computes the column alone.
        (op("Gather", op("Xor", MASKS, MASKS), fed(number(5, int)), axis=2), "run_loop", 2),
        (NARROW, "planar_conv", 1),
    ],
)
def test_auto_takes_it_whole(result, kernel, count):
    graph = from_model(Model([result]).proto)
    found = survey(graph, Target.for_cpu(named_cpu("avx2"), {}))
    assert not partition(Links(graph), found, parse_options({})).refusals
    assert calls([result], kernel) == count
