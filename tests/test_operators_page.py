"""docs/operators.md is written by hand, and must keep up with the embedded compiler."""

import re
from collections import Counter
from pathlib import Path

from omep.compilers.embedded.ops.registry import NEWEST_OPSET, OLDEST_OPSET, OPERATORS

PAGE = (Path(__file__).parents[1] / "docs" / "operators.md").read_text(encoding="utf-8")


def listed_operators():
    for section in PAGE.split("\n## ")[1:]:
        domain = section.partition("\n")[0]
        for cell in re.findall(r"^\| ([A-Z][^|]*) \|", section, re.MULTILINE):
            yield from (("" if domain == "ai.onnx" else domain, op) for op in cell.split(", "))


def test_every_operator_has_one_row():
    # Only omep's own rewrites make the operators of its own domains.
    public = [key for key in OPERATORS if not key[0].startswith("omep")]
    assert Counter(listed_operators()) == Counter(public), "update docs/operators.md"


def test_the_page_names_the_opsets():
    assert f"opsets {OLDEST_OPSET} to {NEWEST_OPSET}" in PAGE
