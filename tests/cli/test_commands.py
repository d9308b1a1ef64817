"""With the embedded compiler, except where a test needs a double that is slow or wrong."""

import runpy
import subprocess
import sys
import warnings
from html.parser import HTMLParser

import numpy as np
import onnx
import onnxruntime
import pytest

from omep import InferenceSession
from omep.analysis import tournament
from omep.analysis.timing import Timing
from omep.errors import OmepWarning
from omep.native.cache import open_cache
from omep.planning import tuning
from tests import support
from tests.planning.doubles import use_double

EMBEDDED = ("--compiler", "embedded", "--placement", "all", "--on-error", "raise", "--threads", 1)
BRIEFLY = ("--seconds", 0.01, "--threads", 1)


def test_bench(omep, model, warm_cache):
    outcome = omep("bench", model, *EMBEDDED, *BRIEFLY, "--dim", "batch_size=8", "--json")
    result = outcome.json
    assert (outcome.status, outcome.err, result["inputs"]) == (0, "", {"x": [8, 16]})
    assert [region["compiler"] for region in result["report"]["regions"]] == ["embedded"]
    assert result["largest_error"] < 1e-5
    assert 0 < result["speedup"]["low"] <= result["speedup"]["ratio"] <= result["speedup"]["high"]
    assert "by the embedded compiler" in omep("bench", model, *EMBEDDED, *BRIEFLY).out


def test_bench_compares_the_precisions(omep, tmp_path, warm_cache):
    nodes, weights = [support.node("MatMul", "x w", "y")], {"w": support.random(256, 128)}
    onnx.save(support.model(nodes, {"x": [64, 256]}, "y", weights), "wide.onnx")
    with warnings.catch_warnings(action="ignore"):  # This CPU may lack bf16.
        outcome = omep("bench", "wide.onnx", *EMBEDDED, *BRIEFLY, "--precision", "all", "--json")
        table = omep("bench", "wide.onnx", *EMBEDDED, *BRIEFLY, "--precision", "all").out
    exact, _, rounded = (outcome.json["precisions"][name] for name in ("fp32", "bf16", "int8"))
    assert (outcome.status, exact["top1_agreement"]) == (0, 1)
    assert exact["largest_error"] < 1e-5 < 1e-3 < rounded["largest_error"]
    assert 0.999 < rounded["cosine"] < exact["cosine"]
    assert [line.split()[0] for line in table.splitlines()[3:7]] == [
        "precision",
        "fp32",
        "bf16",
        "int8",
    ]


def test_bench_fails_on_wrong_answers(omep, model, monkeypatch):
    use_double(monkeypatch, mistakes={"Sin": "Cos"})
    outcome = omep("bench", model, *BRIEFLY)
    assert (outcome.status, "The answers differ" in outcome.out) == (1, True)
    assert omep("bench", model, *BRIEFLY, "--tolerance", 10).status == 0


class _Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def test_explain_draws_a_page_that_stands_alone(omep, model, tmp_path, warm_cache):
    flags = (*EMBEDDED, "--exclude-ops", "Sin")
    assert "1 Sin                 exclude_ops names it" in omep("explain", model, *flags).out
    times = omep("explain", model, *flags, "--html", "--json").json["times"]
    assert set(times["omep"]) == {"region 0 (embedded)", "region 1 (embedded)", "Sin"}
    assert set(times["ort"]) == {"MatMul", "Abs", "Sin", "Neg", "Add"}
    assert [(n["op_type"], n["seconds"] is None) for n in times["left_on_ort"]] == [("Sin", False)]
    page = _Page((tmp_path / "my model.html").read_text(encoding="utf-8"))
    classes = [attributes.get("class") for _, attributes in page.tags]
    assert [classes.count(name) for name in ("box", "node", "edge")] == [3, 5, 3]
    assert "<script>sine</script>" in page.texts
    assert not [tag for tag, attrs in page.tags if tag == "script" or {"src", "href"} & set(attrs)]


def test_verify_passes_and_writes_nothing(omep, model, tmp_path, warm_cache):
    outcome = omep("verify", model, *EMBEDDED, "--exclude-ops", "Sin", "--json")
    assert (outcome.status, outcome.json["compared"], outcome.json["mismatches"]) == (0, 2, [])
    assert not list(tmp_path.glob("omep-mismatch*"))


@pytest.mark.parametrize(("wrong", "as_if"), [("Abs", "Relu"), ("Sin", "Cos"), ("Add", "Sub")])
def test_verify_narrows_to_the_wrong_node(omep, model, tmp_path, monkeypatch, wrong, as_if):
    double = use_double(monkeypatch, mistakes={wrong: as_if})
    np.savez("inputs.npz", x=support.random(5, 16))
    outcome = omep("verify", model, "--inputs", "inputs.npz", "--json")
    (mismatch,) = outcome.json["mismatches"]
    assert (outcome.status, mismatch["op_type"], mismatch["nodes"]) == (1, wrong, 1)
    folder = tmp_path / mismatch["reproducer"]
    assert [node.op_type for node in onnx.load(folder / "model.onnx").graph.node] == [wrong]
    assert f"Mismatch at {wrong}" in omep("verify", model).out
    assert (tmp_path / "omep-mismatch-2").is_dir()
    with pytest.raises(SystemExit, match="disagrees"):
        runpy.run_path(str(folder / "reproduce.py"))
    double.mistakes = {}
    runpy.run_path(str(folder / "reproduce.py"))


def test_a_random_model_is_no_mismatch(omep, tmp_path, monkeypatch):
    use_double(monkeypatch, refuses=("RandomNormalLike",))
    nodes = [support.node("RandomNormalLike", "x", "r"), support.node("Add", "r x", "y")]
    onnx.save(support.model(nodes, {"x": [8]}, {"y": [8]}), "random.onnx")
    outcome = omep("verify", "random.onnx", "--json")
    assert (outcome.status, outcome.json["compared"]) == (0, 1)
    outcome = omep("bench", "random.onnx", *BRIEFLY, "--json")
    assert (outcome.status, outcome.json["largest_error"]) == (0, None)


@pytest.fixture
def tuned(omep, model, monkeypatch):
    """Tunes on a double of the clock, by which ORT takes 1 s and each pace what the test says."""
    for variable in ("OMEP_COMPILER_PATH", "OMEP_COMPILER_IMAGE"):
        monkeypatch.delenv(variable, raising=False)

    def tune(paces, **behaviour):
        double = use_double(monkeypatch, paces=paces, **behaviour)

        def race_double(runs, seconds, pause):
            timings = {}
            for name, run in runs.items():
                slept = []
                with monkeypatch.context() as patch:
                    patch.setattr("time.sleep", slept.append)
                    run()
                timings[name] = Timing((sum(slept) or 1.0,) * 3)
            return timings

        monkeypatch.setattr(tournament, "race", race_double)
        return double, omep("tune", model, "--json").json

    return tune


def test_later_sessions_use_the_winner(tuned, model):
    _, result = tuned({"usual": 0.03, "quick": 0.01, "slow": 0.02})
    assert result["winner"] == "compiler=embedded, placement=auto, pace=quick"
    report = InferenceSession(model).report()
    assert report.notes == (f"Tuned by `omep tune`: {result['winner']}.",)
    assert report.regions[0].cache_hit
    assert support.provider_session(model).report().notes == ()


def test_tune_says_why_each_other_candidate_lost(omep, tuned, model):
    _, result = tuned({"usual": 0.03, "quick": 0.01, "barely": 0.0099, "slow": 0.02})
    remarks = {one["candidate"].rpartition(" ")[2]: one["remark"] for one in result["candidates"]}
    assert (result["winner"].endswith("pace=quick"), remarks["pace=quick"]) == (True, "")
    assert "pace=quick ran at 3.00×" in remarks["placement=auto"]
    assert "ran at 0.50×" in remarks["pace=slow"]
    assert "ran at 1.01×" in remarks["pace=barely"]
    assert "it needs 1.02× in three rounds of four" in omep("tune", model).out


def test_where_ort_wins_nothing_is_compiled(tuned, model, monkeypatch):
    assert tuned({"usual": 0.0})[1]["winner"] == "ONNX Runtime"
    report = InferenceSession(model).report()
    assert not report.regions
    assert "omep tune" in report.left_on_ort[0].reason


def test_a_wrong_candidate_cannot_win(tuned):
    _, result = tuned({"usual": 0.01}, mistakes={"Sin": "Cos"})
    assert result["winner"] == "ONNX Runtime"
    assert "answers differ" in result["candidates"][0]["remark"]


@pytest.mark.parametrize("change", ["ONNX Runtime", "another CPU", "later release"])
def test_a_stale_result_is_ignored_with_a_note(tuned, model, monkeypatch, change):
    tuned({"usual": 0.0})
    if change == "ONNX Runtime":
        monkeypatch.setattr(onnxruntime, "__version__", "1.999.0")
    elif change == "another CPU":
        monkeypatch.setattr(tuning, "_scope", lambda _: "s390x fp32")
    else:
        (slot,) = open_cache(None).root.glob("tuning/*")
        open_cache(None).write_record("tuning", slot.name, {"format": 2})
    report = InferenceSession(model).report()
    assert report.regions
    assert change in report.notes[0]


def test_a_result_outlives_a_change_of_the_compiler(tuned, model):
    tuned({"usual": 0.0})[0].version = "2"
    report = InferenceSession(model).report()
    assert not report.regions
    assert report.notes == ("Tuning again may gain, for the compiler has changed since.",)


def test_cache_clear_keeps_tuning_results_unless_told(omep, tuned):
    tuned({"usual": 0.0})
    assert omep("cache", "--json").json["kinds"]["region"]["entries"] == 1
    assert omep("cache", "path").out.strip() == str(open_cache(None).root)
    assert list(omep("cache", "clear", "--json").json["kinds"]) == ["tuning"]
    assert omep("cache", "clear", "--all", "--json").json["bytes"] == 0


def test_doctor_compiles_a_probe_and_names_what_is_missing(omep):
    outcome = omep("doctor", "--json", "--compiler-path", "absent")
    checks = {check["name"]: check for check in outcome.json["checks"]}
    assert "right answer" in checks["embedded compiler"]["detail"]
    failed = [name for name, check in checks.items() if check["status"] == "failed"]
    assert (outcome.status, failed) == (1, ["onnx-mlir"])


def test_python_dash_m(tmp_path):
    command = [sys.executable, "-m", "omep", "explain", "absent.onnx"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (2, "omep: there is no file absent.onnx\n")


def test_no_flag_is_silently_ignored(omep, model, monkeypatch):
    use_double(monkeypatch)
    report = omep("explain", model, "--exclude-ops", "matmul", "--json").json
    assert [node["op_type"] for node in report["left_on_ort"]] == ["MatMul"]
    with pytest.warns(OmepWarning, match="Did you mean 'MatMul'"):
        omep("explain", model, "--exclude-ops", "Matmull")


def test_compile_options_without_onnx_mlir_warn(omep, model, warm_cache):
    with pytest.warns(OmepWarning, match="Set compiler=onnx-mlir too"):
        outcome = omep("explain", model, "--compile-options", "-O2", "--compiler", "embedded")
    assert outcome.status == 0


def test_explain_folds_identical_regions(omep, tmp_path, monkeypatch):
    use_double(monkeypatch, refuses=("Sin",))
    op_types = ["Abs", "Neg", "Sin"] * 5
    nodes = [support.node(op_type, f"x{i}", f"x{i + 1}") for i, op_type in enumerate(op_types)]
    onnx.save(support.model(nodes, {"x0": [8]}, {"x15": [8]}), "layers.onnx")
    printed = omep("explain", "layers.onnx", "--html").out
    assert (printed.count("1 Abs, 1 Neg"), "5 × 2" in printed) == (1, True)
    assert "region 0 and 4 alike" in (tmp_path / "layers.html").read_text(encoding="utf-8")
