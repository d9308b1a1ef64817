import re
from pathlib import Path

from tests.compilers.embedded.expressions import fed, op, printed
from tests.support import random


def test_the_page_shows_the_ir_that_is_printed():
    page = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text("utf-8")
    layer = op("Relu", op("Add", op("MatMul", fed((2, 64), (3, 64)), random(64, 32)), random(32)))
    blocks = re.findall(r"^```(?!python)(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert len(blocks) == 3
    for stage, shown in blocks:
        pattern = ".*".join(map(re.escape, shown.split("    ...\n")))
        assert re.search(pattern, printed([layer], stage), re.DOTALL), stage
