import re
import subprocess
import sys
from pathlib import Path

import pytest

import omep
from tests.compilers.embedded.expressions import follows_recent_ort
from tools.random_graphs.case import model_of
from tools.random_graphs.generate import generate, shrink
from tools.random_graphs.judge import Setup, WrongError, expectations, judge


@follows_recent_ort
def test_a_slice_of_the_random_graphs():
    command = [sys.executable, "-m", "tools.random_graphs", "--count", "100"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = {words: int(n) for n, words in re.findall(r"(\d+) (.+)", done.stdout)}
    assert counts["graphs"] > 90
    assert counts["nodes compiled"] > 5 * counts["nodes left"]
    assert counts["same answer"] > counts["both raise"] > 0


def test_a_seed_always_gives_the_same_graph():
    assert model_of(generate(7, 18)) == model_of(generate(7, 18)) != model_of(generate(8, 18))


def test_a_wrong_answer_is_noticed(monkeypatch):
    run = omep.InferenceSession.run

    def spoiled(*arguments):
        first, *others = run(*arguments)
        return [~first if first.dtype == bool else first + 1, *others]

    monkeypatch.setattr(omep.InferenceSession, "run", spoiled)
    case = generate(3, 18)
    setup = Setup(18, optimize=False, guard="end", geometry=None)
    with pytest.raises(WrongError, match="output 0"):
        judge([case], [expectations(case, optimize=False)], setup)


def test_shrinking_keeps_only_what_fails():
    def has_product(case):
        return any(node.op_type == "MatMul" for node in case.nodes)

    cases = (generate(seed, 18) for seed in range(100))
    small = shrink(next(c for c in cases if has_product(c) and len(c.nodes) > 5), has_product)
    assert [node.op_type for node in small.nodes] == ["MatMul"]
    assert len(small.feeds) == 1
