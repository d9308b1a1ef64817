"""How a MatMul's operands are laid out. The kernels have tests of their own."""

from tests.compilers.embedded.expressions import check, fed, op, printed


def test_tiny_matrices_that_may_share_their_right_side_lie_together():
    tiny = op("Transpose", fed((2, 12, 4, 33)), perm=[2, 1, 0, 3])
    shared, own = (op("MatMul", tiny, x) for x in (fed((1, 33, 7), (12, 33, 7)), fed((12, 33, 7))))
    assert "a_batch = [48] by [264]" in printed([shared])
    assert "a = in0[" in printed([own])
    check([shared, own])
