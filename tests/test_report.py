import io
import json
import sys
import time

from omep import progress
from omep.report import NodeReport, RegionReport, Report


def test_the_table_names_the_compiler_and_every_reason():
    nodes = (NodeReport("a", "Add"), NodeReport("b", "Add"))
    region = RegionReport("embedded", nodes, 1.5, False, "the CPU changed")
    report = Report((region,), (NodeReport("t", "TopK", "no\x1b[2Jkernel"),))
    assert str(report).splitlines() == [
        "2 of 3 nodes compiled in 1 region by the embedded compiler; 1 left on ONNX Runtime",
        "",
        "region  compiler  nodes  compile  cache  operators",
        "0       embedded  2      1.50 s   miss   2 Add",
        "Cache miss: the CPU changed.",
        "",
        "left on ONNX Runtime  reason",
        "1 TopK                no [2Jkernel",
    ]
    assert json.loads(json.dumps(report.to_json()))["regions"][0]["nodes"][1]["name"] == "b"


def test_identical_regions_share_a_row():
    def region(op_types, hit):
        return RegionReport("embedded", tuple(NodeReport("n", op) for op in op_types), 0.5, hit)

    layers = [region(["MatMul", "Relu"], hit=layer > 0) for layer in range(12)]
    report = Report((region(["Gather"], hit=True), *layers))
    assert str(report).splitlines()[2:] == [
        "region        compiler  nodes   compile  cache  operators",
        "0             embedded  1       0.50 s   hit    1 Gather",
        "1, 2, 3, ...  embedded  12 × 2  6.00 s   miss   1 MatMul, 1 Relu",
    ]
    assert len(report.to_json()["regions"]) == 13


def test_progress_shows_on_a_terminal_and_clears_its_line(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0.001)
    with progress.progress("outer"), progress.progress("inner"):
        deadline = time.monotonic() + 60
        while "inner" not in terminal.getvalue() and time.monotonic() < deadline:
            time.sleep(0.001)
    assert "omep: inner" in terminal.getvalue()
    assert not terminal.getvalue().rstrip("\r").rpartition("\r")[2].replace("\x1b[A", "").strip()


def test_long_work_says_so_in_a_log(monkeypatch):
    log = io.StringIO()
    monkeypatch.setattr(sys, "stderr", log)
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0.001)
    with progress.progress("timing"), progress.progress("compiling", logged=True):
        deadline = time.monotonic() + 60
        while not log.getvalue() and time.monotonic() < deadline:
            time.sleep(0.001)
    assert log.getvalue().startswith("omep: still compiling (")
    assert "timing" not in log.getvalue()
