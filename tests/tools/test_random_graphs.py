import re
import subprocess
import sys
from pathlib import Path

import pytest

import omep
from omep.compilers.embedded.passes import padding
from omep.compilers.embedded.passes.padding.lengths import kept_lengths
from tests.compilers.embedded.expressions import follows_recent_ort
from tools.random_graphs.case import model_of
from tools.random_graphs.encoders import generate_encoder
from tools.random_graphs.generate import generate, shrink
from tools.random_graphs.judge import Setup, WrongError, expectations, judge


def campaign(*arguments):
    command = [sys.executable, "-m", "tools.random_graphs", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return {words: int(n) for n, words in re.findall(r"(\d+) (.+)", done.stdout)}


@follows_recent_ort
def test_a_slice_of_the_random_graphs():
    counts = campaign("--count", "100")
    assert counts["graphs"] > 90
    assert counts["nodes compiled"] > 5 * counts["nodes left"]
    assert counts["same answer"] > counts["both raise"] > 0


@follows_recent_ort
def test_a_slice_of_the_encoders():
    counts = campaign("--encoders", "--count", "10")
    assert counts["graphs"] == 10 > counts["graphs with padding skipped"] > 2
    assert counts["graphs with padding zeroed"] > 0


def test_the_encoders_notice_a_real_token_that_is_skipped(monkeypatch, tmp_path):
    def all_but_the_last(*arguments):
        lengths = kept_lengths(*arguments)
        return arguments[0].dense(lengths.map("sub", 1).map("max", 1))

    monkeypatch.setattr(padding, "kept_lengths", all_but_the_last)
    monkeypatch.setenv("OMEP_CACHE_DIR", str(tmp_path))
    with pytest.raises(WrongError, match="output"):
        for seed in range(10):
            setup = Setup.of(seed, encoders=True)
            case = generate_encoder(seed, setup.opset)
            judge([case], [expectations(case, setup.optimize)], setup)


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
