"""What placement makes of the estimates for convolutions."""

from omep.compilers.embedded.pipeline import survey
from omep.compilers.embedded.target import Target
from omep.graph.links import Links
from omep.graph.onnx_io import from_model
from omep.native.cpu import named_cpu
from omep.options import parse_options
from omep.partition.placement import partition
from tests.compilers.embedded.expressions import Model, fed, op
from tests.compilers.embedded.image_cases import Cases, conv
from tests.support import (
    compiled_session,
    ort_session,
    random,
)


def test_auto_placement_takes_a_strided_stack_of_dynamic_length_whole():
    cases = Cases()
    x = conv(cases, cases.input(1, 1, 4000, dynamic=True), 128, 1, 10, strides=[5], checked=False)
    for _ in range(6):
        x = conv(cases, cases.apply("Relu", x), 128, 128, 3, strides=[2], checked=False)
    cases.add("Relu", x)
    whole = cases.model()
    cases.compare((compiled_session(whole, placement="auto"), ort_session(whole)))


def gain(shape, *layers):
    """Of a chain of Conv and Relu on AVX2. A layer is its filters, its taps and its groups."""
    x, channels, rank = fed(shape), shape[1], len(shape) - 2
    for filters, taps, groups in layers:
        weights = random(filters, channels // groups, *[taps] * rank)
        x = op("Relu", op("Conv", x, weights, group=groups, pads=[taps // 2] * 2 * rank))
        channels = filters
    target = Target.for_cpu(named_cpu("avx2"), {})
    return sum(survey(from_model(Model([x]).proto), target).gains.values())


def test_layers_narrower_than_a_vector_are_a_gain():
    assert gain((1, 3, 128, 128), (3, 1, 1)) > 0
    assert gain((1, 3, 128, 128), (3, 5, 3)) > 0
    assert gain((1, 2, 16000), (4, 5, 1), (1, 1, 1)) > 0


def test_layers_that_ort_runs_in_blocks_with_their_activations_are_a_loss():
    assert gain((1, 16, 64, 64), *[(16, 1, 1)] * 4) < 0
    assert gain((1, 24, 56, 56), *[(24, 3, 24), (24, 1, 1)] * 2) < 0


def test_a_lone_wide_pointwise_layer_does_not_pay_for_its_transposes():
    assert gain((1, 128, 8000), (128, 1, 1)) < 0


def test_a_losing_network_is_not_taken_in_pieces():
    cases = Cases()
    x = cases.apply("Relu", conv(cases, cases.input(1, 3, 112, 112), 32, 3, 3, 3, checked=False))
    for _ in range(3):
        x = cases.apply("Relu", conv(cases, x, 32, 1, 3, 3, group=32, checked=False))
        x = conv(cases, x, 16, 32, 1, 1, checked=False)
        x = cases.apply("Relu", conv(cases, x, 32, 16, 1, 1, checked=False))
    conv(cases, x, 32, 32, 1, 1)
    graph, target = from_model(cases.model()), Target.for_cpu(named_cpu("avx2"), {})
    found = survey(graph, target)
    assert sum(found.gains.values()) < 0 < max(found.gains.values())
    assert not partition(Links(graph), found, parse_options({})).regions
