"""Writes docs/operators.md from the lowerings' own source: `python -m tools.operator_table`."""

import ast
import collections
import functools
import inspect
import textwrap
from pathlib import Path

from omep.compilers.embedded.ops.registry import NEWEST_OPSET, OLDEST_OPSET, OPERATORS

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"

_INTRODUCTION = f"""\
# Operators

<!-- Written by `python -m tools.operator_table`. -->

The embedded compiler takes these operators, in opsets {OLDEST_OPSET} to {NEWEST_OPSET}. \
Every other node runs on ONNX
Runtime in the same session, and `omep explain` gives the reason for each.

- **Types:** float32, float64, bool, and integers of 8 to 64 bits, unless the table lists fewer
  for the first input. float16, bfloat16, float8, 4-bit types, strings and sequences stay on ORT.
- **Shapes:** any size may be dynamic unless the table says otherwise, but ranks must be known.
- **Placement:** `placement=auto` leaves a supported node on ORT where ORT should be faster.

[Reliability](reliability.md) has the test counts and the known differences from ORT.
"""


@functools.cache
def _body(function):
    return ast.parse(textwrap.dedent(inspect.getsource(function))).body[0].body


def _text(argument):
    if isinstance(argument, ast.JoinedStr):
        return "".join(map(_text, argument.values))
    return str(argument.value) if isinstance(argument, ast.Constant) else "…"


def _reasons(function, seen):
    """Those of the function, and of those in its module that it calls."""
    seen.add(function)
    for call in (n for s in _body(function) for n in ast.walk(s) if isinstance(n, ast.Call)):
        name = ast.unparse(call.func)
        helper = function.__globals__.get(name)
        if name == "UnsupportedError":
            yield _text(call.args[0])
        elif name in ("b.integers", "b.numbers", "op.integers"):
            yield f"{_text(call.args[1])} must be constant"
        elif inspect.isfunction(helper) and helper.__module__ == function.__module__:
            yield from () if helper in seen else _reasons(helper, seen)


def _types(function):
    for statement in _body(function):
        call = getattr(statement, "value", None)
        is_check = isinstance(call, ast.Call) and ast.unparse(call.func) == "op.require_types"
        if is_check and not call.keywords:
            listed = eval(ast.unparse(ast.List(call.args)), function.__globals__)
            return ", ".join(dtype.name.lower() for dtype in listed)
    return ""


def _table(domain):
    rows = collections.defaultdict(list)
    for (own_domain, op_type), entry in sorted(OPERATORS.items()):
        if own_domain == domain:
            # Words that are known only for a node at hand say nothing here.
            reasons = dict.fromkeys(r for r in _reasons(entry.lower, set()) if "…" not in r)
            rows[_types(entry.lower), "; ".join(reasons)].append(op_type)
    lines = ["| operators | types | main reasons for declining a node |", "|---|---|---|"]
    lines += (f"| {', '.join(names)} | {types} | {why} |" for (types, why), names in rows.items())
    return "\n".join(lines)


def page():
    domains = sorted({domain for domain, _ in OPERATORS})
    sections = (f"## {domain or 'ai.onnx'}\n\n{_table(domain)}\n" for domain in domains)
    return "\n".join([_INTRODUCTION, *sections])


if __name__ == "__main__":
    PAGE.write_text(page())
