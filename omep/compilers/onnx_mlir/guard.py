"""A region's guard: C that computes and checks its symbolic sizes.

The guard runs before onnx-mlir's code, which trusts its inputs.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable

from omep.errors import CompileError
from omep.graph import symbolic as sym
from omep.graph.substitution import Substitution, innermost_first
from omep.graph.symbolic import Atom, Size

_SURELY_FITS = 2**26
#: Each operation on sizes, in the words of guard.h.
_OPERATIONS = {
    "floordiv": "floordiv({0}, {1})",
    "truncdiv": "truncdiv({0}, {1})",
    "min": "minimum({0}, {1})",
    "max": "maximum({0}, {1})",
    "less": "{0} < {1}",
    "unequal": "{0} != {1}",
    "select": "{0} ? {1} : {2}",
}


class RefusalError(CompileError):
    """onnx-mlir cannot take a node. The message says why."""


def from_c(expression: str, *, signed: bool = False) -> Size:
    """The size that a C expression gives, in the current stage's guard and in later ones."""
    return sym.symbol(expression, signed=signed)


def at_most(a: Size, b: Size) -> Size:
    return 1 - sym.less(b, a)


def step_count(distance: Size, step: int) -> Size:
    """How many steps start before the distance is covered. Unlike ceildiv, it cannot overflow."""
    return sym.floordiv(sym.maximum(distance, 0) - 1, step) + 1


def _wrapped(number: int) -> int:
    """As int64 holds it."""
    return (int(number) + 2**63) % 2**64 - 2**63


class Guard:
    """Straight-line C, one list of statements for each stage.

    Once two sizes have been required to be equal, one stands for both in all that follows.
    """

    def __init__(self) -> None:
        self.stages: list[list[str]] = [[]]
        #: Begins every message: the operator that is being checked.
        self.subject = ""
        #: The equalities required so far. An earlier value may be put back.
        self.equalities = Substitution()
        self._equalities_by_stage: list[Substitution] = []
        #: The stage that gets new statements, and the variables that it has set.
        self._stage = 0
        self._variables: dict[Atom, str] = {}
        self.variable_count = 0
        self._checks: set[str] = set()

    def end_stage(self) -> None:
        self._equalities_by_stage.append(self.equalities)
        self.stages.append([])
        self._stage += 1

    def rewind(self, stage: int) -> None:
        """Go back to a stage's end, which must not rely on what later stages check or compute."""
        if stage < self._stage:
            self._stage, self._variables = stage, {}
            self.equalities = self._equalities_by_stage[stage]

    def resolve(self, size: Size) -> Size:
        """The size in the light of every equality required so far."""
        size = self.equalities(size)
        return _wrapped(size) if isinstance(size, int) else size

    def same(self, a: Size, b: Size) -> bool:
        """Whether the two are proven equal."""
        return self.resolve(a) == self.resolve(b)

    def is_natural(self, size: Size) -> bool:
        """Whether the size is proven not to be negative."""
        return max(sym.lowest(size), sym.lowest(self.resolve(size))) >= 0

    def text(self, size: Size, *, as_double: bool = False) -> str:
        """A C expression for the size, after the statements that it needs."""
        size = self.resolve(size)
        for atom in innermost_first(size, self._variables):
            variable = f"s[{self.variable_count}]"
            self.stages[self._stage].append(f"{variable} = {self._operation(atom)};")
            self._variables[atom] = variable
            self.variable_count += 1
        return self._polynomial(size, as_double)

    def array(self, sizes: Iterable[Size]) -> str:
        return f"(const int64_t[]){{{', '.join(map(self.text, sizes)) or '0'}}}"

    def _operation(self, atom: Atom) -> str:
        if atom.is_symbol:
            return atom.op
        arguments = [self._polynomial(argument) for argument in atom.args]
        if atom.op == "broadcast":
            return "".join(f"{one} != 1 ? {one} : " for one in arguments[:-1]) + arguments[-1]
        return _OPERATIONS[atom.op].format(*arguments)

    def _polynomial(self, size: Size, as_double: bool = False) -> str:
        terms = []
        for monomial, coefficient in sym.terms_of(size):
            number = f"{coefficient}.0" if as_double else str(_wrapped(coefficient))
            factors = ["INT64_MIN" if number == str(-(2**63)) else number]
            factors += (self._variables[atom] for atom in monomial)
            terms.append(" * ".join(factors).removeprefix("1 * "))
        return f"({' + '.join(terms)})" if len(terms) > 1 else terms[0]

    def broadcast(self, a: Size, b: Size) -> Size:
        a, b = self.resolve(a), self.resolve(b)
        result = sym.broadcast(a, b)
        if a == b or 1 in (a, b):
            return result
        first, second = sym.broadcast_members(a), sym.broadcast_members(b)
        if not (first >= second or second >= first):
            fits = sym.either(sym.equal(a, b), sym.equal(a, 1), sym.equal(b, 1))
            self.require(fits, "the shapes cannot be broadcast")
        if not isinstance(result, int):
            # onnx-mlir takes the larger of two dynamic sizes.
            self.limit(sym.equal(result, sym.maximum(a, b)), "broadcast a dynamic size of 1 to 0")
        return result

    def check(self, macro: str, arguments: str, problem: str) -> None:
        """Add a statement of guard.h, unless it has been made already."""
        key = f"{macro}({arguments}"
        if macro == "LIMIT":
            key += str(self._stage)
        if key not in self._checks:
            self._checks.add(key)
            message = json.dumps(f"{self.subject}: {problem}")
            self.stages[self._stage].append(f"{macro}({arguments}, {message});")

    def _assert(self, macro: str, condition: Size, problem: str) -> None:
        condition = self.resolve(condition)
        if condition == 0:
            raise RefusalError(problem)
        if not isinstance(condition, int):
            self.check(macro, self.text(condition), problem)

    def require(self, condition: Size, problem: str) -> None:
        """Fail the run unless the condition holds, as ORT would."""
        self._assert("REQUIRE", condition, problem)

    def require_argument(self, condition: Size, problem: str) -> None:
        """The same, for what ORT calls an invalid argument."""
        self._assert("REQUIRE_ARGUMENT", condition, problem)

    def require_room(self, shape: Iterable[Size], item_bytes: int) -> None:
        """onnx-mlir does not test what malloc returns, nor whether a byte count overflows."""
        sizes = [size for size in map(self.resolve, shape) if size != 1]
        static = [size for size in sizes if isinstance(size, int)]
        if len(static) < len(sizes) or math.prod(static) > _SURELY_FITS:
            factors = sorted(self.text(size, as_double=True) for size in sizes)
            volume = " * ".join([f"{item_bytes}.0", *factors]).replace(" * 1.0 * ", " * ")
            self.check("REQUIRE_ROOM", volume, "its result is larger than the machine's memory")

    def limit(self, condition: Size, inability: str) -> None:
        """A condition of onnx-mlir's own. It is waived if the stage has nothing to compute."""
        self._assert("LIMIT", condition, f"onnx-mlir cannot {inability}")

    def require_equal(self, a: Size, b: Size, problem: str) -> Size:
        self.require(sym.equal(a, b), problem)
        a, b = self.resolve(a), self.resolve(b)
        if solution := _solved(b, a) or _solved(a, b):
            self.equalities = self.equalities.and_then(*solution)
        return self.resolve(b if isinstance(b, int) else a)


def _solved(left: Size, right: Size) -> tuple[Atom, Size] | None:
    """An atom of the left side, and what it must be if the sides are equal.

    A sum is solved only against a constant, where that fixes a shape; it would else just hide the
    atom's sign.
    """
    for monomial, coefficient in sym.terms_of(left):
        if len(monomial) == 1 and coefficient == 1:
            rest = left - sym.Sym(((monomial, 1),))
            value = right - rest
            if (rest == 0 or isinstance(right, int)) and monomial[0] not in sym.atoms_in([value]):
                return monomial[0], value
    return None
