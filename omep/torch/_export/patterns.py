"""onnxscript's rewrite rules by name, for the ``ort+`` back end."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir
from onnxscript import rewriter
from onnxscript.rewriter.rules import common

from omep.errors import OptionError

Patterns = str | Iterable[str] | None


def select_patterns(enable: Patterns, disable: Patterns) -> tuple[str, ...]:
    """Rule names from lists or comma-separated text, where ``default`` and ``all`` are groups."""
    chosen = _expand("default" if enable is None else enable) - _expand(disable or ())
    return tuple(name for name in _rules() if name in chosen)


def apply_patterns(model: ir.Model, names: Sequence[str]) -> dict[str, int]:
    """Rewrite in place, and count the matches of each rule that had any."""
    counts = {name: rewriter.RewriteRuleSet(_rules()[name]).apply_to_model(model) for name in names}
    return {name: count for name, count in counts.items() if count}


@functools.cache
def _rules() -> dict[str, list[Any]]:
    rules = {}
    for name in common.__all__:
        found = getattr(common, name)
        found = found() if callable(found) else found
        short_name = name.removesuffix("_rules").removesuffix("_rule")
        rules[short_name] = [found] if isinstance(found, rewriter.RewriteRule) else list(found)
    return rules


def _expand(patterns: str | Iterable[str]) -> set[str]:
    rules = _rules()
    # The optimizer's own choice, and the rules that fold a bias or a transpose into Gemm.
    default = [
        name
        for name, group in rules.items()
        if name.endswith("matmul_add_to_gemm")
        or any(rule in rewriter._DEFAULT_REWRITE_RULES for rule in group)
    ]
    groups = {"default": default, "all": list(rules)} | {name: [name] for name in rules}
    names: set[str] = set()
    for pattern in patterns.split(",") if isinstance(patterns, str) else patterns:
        pattern = pattern.strip()
        if pattern and pattern not in groups:
            nearest = difflib.get_close_matches(pattern, groups, n=1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Known: {', '.join(groups)}."
            raise OptionError(f"Unknown pattern {pattern!r}. {hint}")
        names.update(groups.get(pattern, ()))
    return names
