from dataclasses import replace

import numpy as np
import pytest

from omep.graph.fingerprint import fingerprint
from omep.graph.onnx_io import from_model
from omep.native.platform.mappings import map_file
from omep.options import Options
from omep.planning.deferral import pack_request, unpack_request
from tests import support

SIZE = 50_000


def adding(weight):
    x = support.tensor("x", [SIZE], weight.dtype)
    graph = from_model(support.model([support.node("Add", "x w", "y")], [x], "y", {"w": weight}))
    return replace(graph, constants={"w": weight})


@pytest.mark.parametrize(
    ("weight", "with_weights", "travels"),
    [
        (support.random(SIZE), False, False),
        (support.random(SIZE), True, True),
        (np.arange(SIZE), False, True),  # A list of zeros would get other code.
    ],
)
def test_a_weight_travels_only_if_it_shapes_the_code(weight, with_weights, travels):
    request = pack_request(graph := adding(weight), Options(), 0, with_weights=with_weights)
    assert (len(request) > weight.nbytes) == travels
    sent, given = (
        fingerprint(one, with_weights=with_weights) for one in (unpack_request(request)[0], graph)
    )
    assert sent.key == given.key


def test_a_weight_in_a_file_travels_as_its_place(tmp_path):
    (tmp_path / "data").write_bytes(b"odd" + (weight := support.random(SIZE)).tobytes())
    graph = adding(map_file(tmp_path / "data")[3:].view(np.float32))
    request = pack_request(graph, Options(), 0, with_weights=True)
    assert len(request) < 2000
    np.testing.assert_array_equal(unpack_request(request)[0].constants["w"], weight)
