"""What placement makes of the estimates for convolutions."""

from tests.compilers.embedded.image_cases import Cases, conv
from tests.support import (
    compiled_session,
    ort_session,
    provider_session,
)


def test_auto_placement_takes_a_strided_stack_of_dynamic_length_whole():
    cases = Cases()
    x = conv(cases, cases.input(1, 1, 4000, dynamic=True), 128, 1, 10, strides=[5], checked=False)
    for _ in range(6):
        x = conv(cases, cases.apply("Relu", x), 128, 128, 3, strides=[2], checked=False)
    cases.add("Relu", x)
    whole = cases.model()
    cases.compare((compiled_session(whole, placement="auto"), ort_session(whole)))


def test_auto_placement_leaves_a_lone_pointwise_layer_whose_transposes_cost_more():
    cases = Cases()
    conv(cases, cases.input(1, 16, 8000), 16, 16, 1)
    assert not provider_session(cases.model(), placement="auto").report().regions
