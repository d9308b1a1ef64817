import numpy as np

from tests.compilers.embedded.expressions import calls, check, dynamic, fed, op


def einsum(equation, *operands):
    return op(
        "Einsum", *(fed(x) if isinstance(x, tuple) else x for x in operands), equation=equation
    )


def test_equations():
    whole = fed(np.arange(6).reshape(2, 3))
    check(
        [
            einsum("ij,jk", (3, 4), (4, 5)),
            einsum("bij, bkj -> bki", dynamic((2, 3, 4), (1, 1, 9)), dynamic((2, 5, 4), (3, 2, 9))),
            einsum("...ij,...j->...i", (2, 1, 3, 4), (1, 5, 4)),
            einsum("abcd,dbe->eac", (2, 3, 4, 5), (5, 3, 6)),
            einsum("ij,jk,kl->li", (2, 3), (3, 4), (4, 5)),
            einsum("ij,j->i", (3, 4), (1,)),
            einsum("i,j", (3,), (4,)),
            einsum("i,i", (9,), (9,)),
            einsum("ij,k->k", (3, 4), (2,)),
            einsum("bii->bi", (2, 4, 4)),
            einsum("ii", (4, 4)),
            einsum("ba", (2, 3)),
            einsum("ij,kj->ik", whole, whole),
        ]
    )


def test_attention_written_with_it_is_fused():
    q = fed((2, 3, 9, 8), (1, 3, 2, 8))
    result = einsum("bhqk,bhkd->bhqd", op("Softmax", einsum("bhqd,bhkd->bhqk", q, q)), q)
    assert calls([result], "attention") == 1
    check([result])
