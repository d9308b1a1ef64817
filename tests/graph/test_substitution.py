import itertools

from omep.graph import symbolic as sym
from omep.graph.substitution import Substitution

A, B, C = (sym.symbol(name, signed=True) for name in "abc")


def replacing(*pairs):
    substitution = Substitution()
    for size, value in pairs:
        substitution = substitution.and_then(sym.as_atom(size), value)
    return substitution


def formula(a, b):
    wider = sym.broadcast(
        sym.maximum(a, 1), sym.maximum(a * b, 1) * sym.less(a, 0) + sym.less(-1, a)
    )
    ratio = sym.select(sym.unequal(b, 0), sym.truncdiv(a, b), sym.floordiv(a - 3, 2))
    return wider * sym.minimum(a, b) + ratio + sym.less(a, b * b)


def test_numbers_in_place_of_symbols_give_the_value():
    for a, b in itertools.product(range(-4, 5), repeat=2):
        assert replacing((A, a), (B, b))(formula(A, B)) == formula(a, b)


def test_an_equality_simplifies_at_any_depth():
    size = sym.select(sym.equal(A, B), sym.floordiv(A * C, B), 7)
    assert replacing((B, A))(size) == C


def test_a_later_equality_applies_to_what_earlier_ones_gave():
    assert replacing((A, B + 1), (B, 4))(A * B) == 20


def test_sizes_may_nest_deeper_than_python_recurses():
    size = A
    for _ in range(1500):
        size = sym.minimum(sym.truncdiv(size, -1), B)
    assert replacing((A, 3), (B, 9))(size) == 3
