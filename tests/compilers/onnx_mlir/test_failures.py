"""A compiler that rejects, crashes or hangs: its double, and the real one."""

import dataclasses
import time
from pathlib import Path

import numpy as np
import pytest

from omep.compilers.onnx_mlir.lowering import survey  # noqa: F401  (fills the table)
from omep.compilers.onnx_mlir.site import ANY, TABLE
from omep.errors import CompileError, CompileTimeoutError, OmepWarning, OptionError
from tests.support import assert_matches_ort, model, node, provider_session, random

CHAIN = model(
    [node("Neg", "x", "a"), node("Erf", "a", "b"), node("Tanh", "b", "y")], {"x": ["n"]}, "y"
)
FEED = {"x": random(7)}


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("reject", "status 1: error: 'onnx.Erf' op is refused by the double"),
        ("crash", "crashed (Segmentation fault): Assertion of the double failed"),
        ("nothing", "made no library"),
    ],
)
def test_the_node_at_fault_is_found_and_remembered(double, doubles, monkeypatch, fault, words):
    monkeypatch.setenv("DOUBLE_FAULT", f"{fault} Erf")
    counts = []
    for _ in range(2):
        with pytest.warns(OmepWarning):
            session = assert_matches_ort(CHAIN, FEED, left="Erf", on_error="fallback", **doubles)
        assert words in session.report().left_on_ort[0].reason
        counts.append(len(double.compiles()))
    assert counts[0] == counts[1]


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


def test_a_hang_ends_at_the_time_limit_with_the_compilers_children(double, monkeypatch):
    monkeypatch.setenv("DOUBLE_FAULT", "hang Erf")
    with pytest.raises(CompileTimeoutError, match="did not finish in 2 s"):
        provider_session(CHAIN, compile_timeout=2, **double.options)
    pid, deadline = double.log.with_suffix(".pid").read_text(), time.monotonic() + 10
    while is_running(pid) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not is_running(pid)


def test_raising_shows_the_compilers_words(double, monkeypatch):
    monkeypatch.setenv("DOUBLE_FAULT", "reject Erf")
    with pytest.raises(CompileError, match="refused by the double"):
        provider_session(CHAIN, **double.options)


@pytest.mark.onnx_mlir
def test_a_node_that_the_real_compiler_rejects_is_left_alone(real, monkeypatch, tmp_path):
    # onnx-mlir cannot add unsigned integers, which the table is made to forget.
    monkeypatch.setitem(TABLE, "Add", dataclasses.replace(TABLE["Add"], types=ANY))
    nodes = [node("Cast", "x", "a", to=2), node("Add", "a a", "b"), node("Cast", "b", "y", to=1)]
    feed = {"x": np.arange(9, dtype=np.float32)}
    options = {"on_error": "fallback", "cache_dir": tmp_path, **real}
    with pytest.warns(OmepWarning):
        session = assert_matches_ort(model(nodes, feed, "y"), feed, left="Add", **options)
    assert "arith.addi" in session.report().left_on_ort[0].reason
    assert len(session.report().regions) == 2


@pytest.mark.onnx_mlir
def test_the_real_compiler_is_held_to_the_time_limit(real, tmp_path):
    options = {"on_error": "fallback", "compile_timeout": 0.01, "cache_dir": tmp_path, **real}
    with pytest.warns(OmepWarning, match="did not finish"):
        session = provider_session(CHAIN, **options)
    assert not session.report().regions
    assert session.run(None, FEED)[0].shape == (7,)
    assert_matches_ort(CHAIN, FEED, **{**options, "compile_timeout": 300})


@pytest.mark.onnx_mlir
@pytest.mark.parametrize("flags", ["--no-such-flag", "--modelSize=huge", "stray.onnx"])
def test_the_real_compiler_names_a_bad_flag(real, flags):
    with pytest.raises(OptionError, match="does not accept"):
        provider_session(CHAIN, compile_options=flags, on_error="fallback", **real)
