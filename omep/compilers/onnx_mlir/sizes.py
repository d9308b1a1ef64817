"""Integers that are known only at run time, and the C that computes and checks them.

The C is the region's guard. It runs before onnx-mlir's code, which trusts its inputs.
"""

from __future__ import annotations

import json
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from omep.errors import CompileError

INT64_MAX = 2**63 - 1
_SURELY_FITS = 2**26


class RefusalError(CompileError):
    """onnx-mlir cannot take a node. The message says why."""


@dataclass(frozen=True)
class Product:
    """A constant times some of the guard's variables, so that reshapes cancel out."""

    factor: int
    variables: tuple[int, ...]


#: Conditions are sizes too: 0 or 1.
Size = int | Product


def _truncating_quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0


#: The functions of guard.h, and their values on constants.
_FUNCTIONS: dict[str, Callable[..., int]] = {
    "equal": operator.eq,
    "less": operator.lt,
    "smaller": min,
    "larger": max,
    "quotient": _truncating_quotient,
    "as_int32": lambda a: (a + 2**31) % 2**32 - 2**31,
}


def _product(factor: int, variables: Iterable[int]) -> Size:
    factor = (factor + 2**63) % 2**64 - 2**63
    ordered = tuple(sorted(variables))
    return Product(factor, ordered) if factor and ordered else factor


class Guard:
    """Straight-line C, one list of statements for each stage. Equal expressions are shared."""

    def __init__(self) -> None:
        self.stages: list[list[str]] = [[]]
        #: Begins every message: the operator that is being checked.
        self.subject = ""
        self._variables: dict[str, int] = {}
        self._natural: set[int] = set()
        self._aliases: dict[int, Size] = {}
        self._broadcasts: dict[Size, frozenset[Size]] = {}
        self._checks: set[str] = set()
        #: How many equalities were known when each stage ended.
        self._known_by: list[int] = []

    @property
    def variable_count(self) -> int:
        return len(self._variables)

    @property
    def equality_count(self) -> int:
        return len(self._aliases)

    def forget_equalities(self, kept: int) -> None:
        while len(self._aliases) > kept:
            self._aliases.popitem()

    def end_stage(self) -> None:
        self._known_by.append(self.equality_count)
        self.stages.append([])

    def rewind(self, stage: int) -> None:
        """Forget what only later stages check, for this one must not rely on it."""
        if stage < len(self._known_by):
            self.forget_equalities(self._known_by[stage])

    def resolve(self, size: Size) -> Size:
        """The size in the light of every equality required so far."""
        factor, variables = self._parts(size)
        return _product(factor, variables)

    def _parts(self, size: Size) -> tuple[int, list[int]]:
        if not isinstance(size, Product):
            return int(size), []
        factor, variables = size.factor, []
        for variable in size.variables:
            alias = self._aliases.get(variable)
            scale, more = (1, [variable]) if alias is None else self._parts(alias)
            factor *= scale
            variables += more
        return factor, variables

    def text(self, size: Size) -> str:
        size = self.resolve(size)
        if isinstance(size, int):
            return "INT64_MIN" if size == -(2**63) else str(size)
        factors = [f"s[{variable}]" for variable in size.variables]
        return " * ".join(factors if size.factor == 1 else [self.text(size.factor), *factors])

    def array(self, sizes: Iterable[Size]) -> str:
        return f"(const int64_t[]){{{', '.join(map(self.text, sizes)) or '0'}}}"

    def define(self, expression: str, *, natural: bool) -> Size:
        """A variable that holds the C expression. A natural one is never negative."""
        if expression not in self._variables:
            variable = self._variables[expression] = len(self._variables)
            self.stages[-1].append(f"s[{variable}] = {expression};")
        if natural:
            self._natural.add(self._variables[expression])
        return self.resolve(Product(1, (self._variables[expression],)))

    def is_natural(self, size: Size) -> bool:
        factor, variables = self._parts(size)
        return factor >= 0 and self._natural.issuperset(variables)

    def call(self, function: str, *arguments: Size, natural: bool = False) -> Size:
        sizes = [self.resolve(argument) for argument in arguments]
        if all(isinstance(size, int) for size in sizes):
            return int(_FUNCTIONS[function](*sizes))
        natural = natural or (function != "as_int32" and all(map(self.is_natural, sizes)))
        return self.define(f"{function}({', '.join(map(self.text, sizes))})", natural=natural)

    def same(self, a: Size, b: Size) -> bool:
        """Whether the two are proven equal."""
        return self.resolve(a) == self.resolve(b)

    def times(self, *sizes: Size) -> Size:
        factor, variables = 1, []
        for size in sizes:
            scale, more = self._parts(size)
            factor *= scale
            variables += more
        return _product(factor, variables)

    def plus(self, a: Size, b: Size) -> Size:
        (a_factor, a_variables), (b_factor, b_variables) = self._parts(a), self._parts(b)
        if not a_factor or not b_factor or sorted(a_variables) == sorted(b_variables):
            return _product(a_factor + b_factor, a_variables if a_factor else b_variables)
        natural = self.is_natural(a) and self.is_natural(b)
        return self.define(" + ".join(sorted((self.text(a), self.text(b)))), natural=natural)

    def minus(self, a: Size, b: Size) -> Size:
        return self.plus(a, self.times(-1, b))

    def quotient(self, a: Size, b: Size) -> Size:
        """Rounds towards zero. The caller requires that ``b`` is not 0."""
        (a_factor, a_variables), (b_factor, b_variables) = self._parts(a), self._parts(b)
        if b_factor and a_factor % b_factor == 0 and Counter(b_variables) <= Counter(a_variables):
            left = Counter(a_variables) - Counter(b_variables)
            return _product(a_factor // b_factor, left.elements())
        return self.call("quotient", a, b)

    def steps(self, distance: Size, step: Size) -> Size:
        """How many steps start before a positive step has covered the distance."""
        distance = self.larger(distance, 0)
        if self.same(step, 1):
            return distance
        rest = self.quotient(self.minus(distance, 1), step)
        return self.as_natural(self.choose(self.less(0, distance), self.plus(rest, 1), 0))

    def as_natural(self, size: Size) -> Size:
        """The caller has made sure that the size is not negative."""
        return size if self.is_natural(size) else self.call("larger", size, 0, natural=True)

    def equal(self, a: Size, b: Size) -> Size:
        if self.same(a, b):
            return 1
        if 1 in (self._known_less(a, b), self._known_less(b, a)):
            return 0
        return self.call("equal", a, b, natural=True)

    def _known_less(self, a: Size, b: Size) -> int | None:
        a, b = self.resolve(a), self.resolve(b)
        if a in (b, INT64_MAX) or (isinstance(b, int) and b <= 0 and self.is_natural(a)):
            return 0
        return 1 if isinstance(a, int) and a < 0 and self.is_natural(b) else None

    def less(self, a: Size, b: Size) -> Size:
        known = self._known_less(a, b)
        return self.call("less", a, b, natural=True) if known is None else known

    def at_most(self, a: Size, b: Size) -> Size:
        return self.negation(self.less(b, a))

    def negation(self, condition: Size) -> Size:
        return self.equal(condition, 0)

    def either(self, a: Size, b: Size) -> Size:
        return self.choose(a, 1, b)

    def smaller(self, a: Size, b: Size) -> Size:
        if self._known_less(a, b) == 0:
            return self.resolve(b)
        return self.resolve(a) if self._known_less(b, a) == 0 else self.call("smaller", a, b)

    def larger(self, a: Size, b: Size) -> Size:
        if self._known_less(a, b) == 0:
            return self.resolve(a)
        if self._known_less(b, a) == 0:
            return self.resolve(b)
        return self.call("larger", a, b, natural=self.is_natural(a) or self.is_natural(b))

    def choose(self, condition: Size, then: Size, otherwise: Size) -> Size:
        condition = self.resolve(condition)
        if isinstance(condition, int) or self.same(then, otherwise):
            return self.resolve(then if condition else otherwise)
        expression = f"{self.text(condition)} ? {self.text(then)} : {self.text(otherwise)}"
        return self.define(expression, natural=self.is_natural(then) and self.is_natural(otherwise))

    def broadcast(self, a: Size, b: Size) -> Size:
        a, b = self.resolve(a), self.resolve(b)
        if a == b or 1 in (a, b):
            return b if a == 1 else a
        if isinstance(a, int) or isinstance(b, int):
            fixed, other = (a, b) if isinstance(a, int) else (b, a)
            fits = self.either(self.equal(other, 1), self.equal(other, fixed))
            self.require(fits, "the shapes cannot be broadcast")
            return fixed
        first, second = (self._broadcasts.get(size, frozenset([size])) for size in (a, b))
        result: Size
        if first >= second or second >= first:
            result = a if first >= second else b
        else:
            ones = self.either(self.equal(a, 1), self.equal(b, 1))
            self.require(self.either(self.equal(a, b), ones), "the shapes cannot be broadcast")
            result = self.choose(self.equal(a, 1), b, a)
            self._broadcasts[result] = first | second
        # onnx-mlir takes the larger of two dynamic sizes.
        self.limit(self.equal(result, self.larger(a, b)), "broadcast a dynamic size of 1 to 0")
        return result

    def check(self, macro: str, arguments: str, problem: str) -> None:
        """Add a statement of guard.h, unless it has been made already."""
        key = f"{macro}({arguments}"
        if macro == "LIMIT":
            key += str(len(self.stages))
        if key not in self._checks:
            self._checks.add(key)
            message = json.dumps(f"{self.subject}: {problem}")
            self.stages[-1].append(f"{macro}({arguments}, {message});")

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
            volume = " * ".join([f"{item_bytes}.0", *sorted(map(self.text, sizes))])
            self.check("REQUIRE_ROOM", volume, "its result is larger than the machine's memory")

    def limit(self, condition: Size, inability: str) -> None:
        """A condition of onnx-mlir's own. It is waived if the stage has nothing to compute."""
        self._assert("LIMIT", condition, f"onnx-mlir cannot {inability}")

    def require_equal(self, a: Size, b: Size, problem: str) -> Size:
        self.require(self.equal(a, b), problem)
        a, b = self.resolve(a), self.resolve(b)
        for size, other in ((b, a), (a, b)):
            if isinstance(size, Product) and size == Product(1, size.variables[:1]):
                variable = size.variables[0]
                if variable not in self._parts(other)[1]:
                    self._aliases[variable] = other
                    break
        return self.resolve(b if isinstance(b, int) else a)
