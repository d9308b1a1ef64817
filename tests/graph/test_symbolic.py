"""Whatever the simplifier makes of an expression has that expression's value, within its bounds."""

import math
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omep.graph import symbolic as sym

SYMBOLS = [sym.symbol("size", 0), sym.symbol("size", 1), sym.symbol("number", 2, signed=True)]


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


#: What builds it, and what it means.
OPERATIONS = {
    "add": (operator.add, operator.add),
    "sub": (operator.sub, operator.sub),
    "mul": (operator.mul, operator.mul),
    "floordiv": (sym.floordiv, operator.floordiv),
    "truncdiv": (sym.truncdiv, truncated),
    "min": (sym.minimum, min),
    "max": (sym.maximum, max),
    "less": (sym.less, operator.lt),
    "unequal": (sym.unequal, operator.ne),
    "select": (
        lambda a, b: sym.select(sym.less(a, 2), a, b),
        lambda a, b: a if a < 2 else b,
    ),
}

trees = st.recursive(
    st.one_of(st.integers(-4, 6), st.sampled_from(SYMBOLS)),
    lambda inner: st.tuples(st.sampled_from(sorted(OPERATIONS)), inner, inner),
    max_leaves=10,
)
assignments = st.tuples(st.integers(0, 9), st.integers(0, 9), st.integers(-9, 9))
seeded = settings(max_examples=100, derandomize=True, deadline=None, database=None)


def built(tree):
    return OPERATIONS[tree[0]][0](*map(built, tree[1:])) if isinstance(tree, tuple) else tree


def meant(tree, values):
    if isinstance(tree, tuple):
        return int(OPERATIONS[tree[0]][1](*(meant(part, values) for part in tree[1:])))
    return value_of(tree, values)


def value_of(size, values):
    def of_atom(atom):
        if atom.is_symbol:
            return values[atom.args[0]]
        args = [value_of(arg, values) for arg in atom.args]
        if atom.op == "select":
            return args[1] if args[0] else args[2]
        if atom.op == "broadcast":
            return next((arg for arg in args if arg != 1), 1)
        return int(OPERATIONS[atom.op][1](*args))

    return sum(scale * math.prod(map(of_atom, atoms)) for atoms, scale in sym.terms_of(size))


@settings(seeded, max_examples=600)
@given(trees, assignments)
def test_simplifying_keeps_the_value_and_bounds_it(tree, values):
    try:
        wanted = meant(tree, values)
    except ZeroDivisionError:
        return
    size = built(tree)
    assert value_of(size, values) == wanted
    assert sym.lowest(size) <= wanted <= sym.highest(size)


polynomials = st.recursive(
    st.one_of(st.integers(-4, 6), st.sampled_from(SYMBOLS)),
    lambda inner: st.tuples(st.sampled_from(["add", "sub", "mul"]), inner, inner),
    max_leaves=5,
).map(built)


@seeded
@given(polynomials, polynomials, polynomials)
def test_equal_polynomials_are_equal(a, b, c):
    assert (a + b) * c == c * b + a * c
    assert a - a == 0


@seeded
@given(polynomials, polynomials)
def test_an_exact_quotient_is_exact(a, b):
    quotient = sym.exact_quotient(a, b)
    assert quotient is None or quotient * b == a


@seeded
@given(st.lists(st.sampled_from([1, 3, *SYMBOLS[:2]]), min_size=2, max_size=4), st.data())
def test_broadcasting_gives_the_size_that_is_not_one(sizes, data):
    whole = 3 if 3 in sizes else data.draw(st.sampled_from([0, 1, 5]))
    values = data.draw(st.tuples(*[st.sampled_from([1, whole])] * 2))
    result = sizes[0]
    for size in sizes[1:]:
        result = sym.broadcast(result, size)
    assert value_of(result, values) == (whole if {value_of(s, values) for s in sizes} - {1} else 1)


def test_what_reshapes_rely_on_is_known_before_the_run():
    batch, length, _ = SYMBOLS
    assert sym.floordiv(batch * length * 384, length * batch * 32) == 12
    assert sym.maximum(batch, 0) is batch
    assert sym.equal(batch + 1, 0) == 0
    assert sym.broadcast(sym.broadcast(batch, length), batch) == sym.broadcast(length, batch)


def test_a_symbolic_size_cannot_be_mistaken_for_a_truth_value():
    with pytest.raises(TypeError, match="no truth value"):
        bool(sym.equal(SYMBOLS[0], 1))
