"""The operators that change an image's size, against ONNX Runtime."""

import itertools

import pytest

from tests.compilers.embedded.image_cases import Cases, floats
from tests.support import int64


@pytest.mark.parametrize("layout", ["input", "channels_last"])
def test_resize(layout):
    cases = Cases()
    x = getattr(cases, layout)(2, 11, 6, 10, dynamic=True)
    targets = [[cases.constant(floats(1, 1, *scales))] for scales in ((2, 2), (0.6, 1.7))]
    targets += [["", cases.constant(int64(2, 11, *sizes))] for sizes in ((1, 25), (9, 4))]
    roundings = itertools.cycle(
        ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil", "floor")
    )
    for target, coordinates in itertools.product(
        targets, ("asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners")
    ):
        for more in ({"nearest_mode": next(roundings)}, {"mode": "linear"}):
            cases.add("Resize", x, "", *target, coordinate_transformation_mode=coordinates, **more)
    cases.add("Resize", x, "", cases.constant(floats(1, 1, 1.1, 1.09)), mode="linear")
    line = getattr(cases, layout)(2, 8, 7)
    cases.add("Resize", line, "", cases.constant(floats(3)), axes=[2], mode="linear")
    cases.check()


@pytest.mark.parametrize(("op", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_resize_of_old_opsets(op, opset):
    cases = Cases(opset)
    x = cases.input(1, 3, 5, 8)
    for mode, scale in itertools.product(("nearest", "linear"), (2, 1.5 if opset == 9 else 0.6)):
        cases.add(op, x, cases.constant(floats(1, 1, 2, scale)), mode=mode)
    cases.check()


def test_depth_and_space():
    cases = Cases()
    for x in (cases.input(2, 36, 6, 12, dynamic="all"), cases.channels_last(2, 36, 6, 12)):
        for side in (2, 3):
            cases.add("SpaceToDepth", x, blocksize=side)
            cases.add("DepthToSpace", x, blocksize=side)
            cases.add("DepthToSpace", x, blocksize=side, mode="CRD")
    cases.check(tolerance=0)
