"""Planning, through real sessions, with a double in place of the compiler."""

import signal
import threading
import time
import warnings
from dataclasses import replace

import numpy as np
import onnx
import pytest

from omep.errors import CacheError, CompileError, CompilerKilledError, OmepWarning
from omep.graph.onnx_io import from_model
from omep.native.cache import open_cache
from omep.native.process import run_tool
from omep.options import Options
from omep.partition import limits
from omep.planning import bisection, jobs
from omep.planning.planner import plan_graph
from tests import support
from tests.planning.doubles import CompilerDouble, use_double


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OMEP_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(scope="module", autouse=True)
def shim_built_in_the_shared_cache(shared_cache):
    from omep.provider import plugin

    plugin.register()


def chain(op_types, prefix="v", shape=("n", 4)):
    op_types = op_types.split()
    nodes = [support.node(op, f"{prefix}{i}", f"{prefix}{i + 1}") for i, op in enumerate(op_types)]
    return support.model(nodes, {f"{prefix}0": shape}, {f"{prefix}{len(nodes)}": shape})


def checked_report(model, **options):
    session = support.provider_session(model, optimize=False, **{"on_error": "fallback", **options})
    feeds = {model.graph.input[0].name: support.random(3, 4)}
    support.assert_same_outputs(
        session.run(None, feeds), support.ort_session(model).run(None, feeds)
    )
    return session.report()


def placed(report):
    return sorted(" ".join(node.op_type for node in region.nodes) for region in report.regions)


def test_a_warm_start_neither_surveys_nor_compiles_even_under_other_names(monkeypatch):
    double = use_double(monkeypatch, refuses=("Sin",))
    cold = checked_report(chain("Abs Neg Sin Cos"))
    warm = checked_report(chain("Abs Neg Sin Cos", prefix="other", shape=("batch", 4)))
    assert placed(cold) == placed(warm) == ["Abs Neg", "Cos"]
    assert (len(double.surveys), len(double.compiled)) == (1, 2)
    assert [r.cache_hit for r in (*cold.regions, *warm.regions)] == [False, False, True, True]
    assert [(n.op_type, n.reason) for n in warm.left_on_ort] == [("Sin", "refused")]


def test_equal_regions_compile_once(monkeypatch):
    double = use_double(monkeypatch, refuses=("Sin",))
    assert placed(checked_report(chain("Abs Neg Sin " * 4))) == ["Abs Neg"] * 4
    assert double.compiled == [["Abs", "Neg"]]


@pytest.mark.parametrize(("embeds", "compiles"), [(True, 2), (False, 1)])
def test_weights_are_in_the_key_only_if_they_are_in_the_library(embeds, compiles):
    double = CompilerDouble()
    double.embeds_weights = embeds
    for seed in (1, 2):
        weights = support.random(4, 4, seed=seed)
        nodes = [support.node("MatMul", "x w", "y")]
        graph = from_model(support.model(nodes, {"x": [2, 4]}, {"y": [2, 4]}, {"w": weights}))
        (region,) = plan_graph(graph, Options(), double).regions
        np.testing.assert_array_equal(region.graph.constants["w"], weights)
    assert len(double.compiled) == compiles


def test_a_failed_region_is_split_and_the_verdict_remembered(monkeypatch):
    double = use_double(monkeypatch, fails_on=("Sin",))
    model = chain("Abs Neg Cos Tanh Relu Sin Exp Neg Abs")
    for is_warm in (False, True):
        double.compiled.clear()
        with pytest.warns(OmepWarning, match="the double's own words") as caught:
            report = checked_report(model)
        assert len(caught) == 1
        assert placed(report) == ["Abs Neg Cos Tanh Relu", "Exp Neg Abs"]
        assert "the double's own words" in report.left_on_ort[0].reason
        assert bool(double.compiled) != is_warm
    with pytest.raises(Exception, match="the double's own words"):
        checked_report(model, on_error="raise")


def test_a_region_that_fails_only_as_a_whole_stays_compiled_in_pieces(monkeypatch):
    use_double(monkeypatch, largest_region=2)
    with warnings.catch_warnings(action="error"):
        assert placed(checked_report(chain("Abs Neg Cos Tanh"))) == ["Abs Neg", "Cos Tanh"]


def test_a_hanging_node_is_found_and_tried_again_only_with_more_time(monkeypatch):
    double = use_double(monkeypatch, hangs_on=("Sin",))
    for timeout, is_tried in ((0.1, True), (0.1, False), (0.2, True)):
        double.compiled.clear()
        with pytest.warns(OmepWarning, match="did not finish"):
            assert placed(checked_report(chain("Abs Sin"), compile_timeout=timeout)) == ["Abs"]
        assert (["Sin"] in double.compiled) == is_tried


def test_the_search_is_bounded(monkeypatch):
    monkeypatch.setattr(bisection, "_MOST_ATTEMPTS", 4)
    double = use_double(monkeypatch, largest_region=0)
    with pytest.warns(OmepWarning):
        report = checked_report(chain("Abs Neg Cos Tanh Relu Sin Exp " * 9))
    assert len(double.compiled) <= 5
    assert (report.regions, len(report.left_on_ort)) == ((), 63)
    assert "cut short" in report.left_on_ort[0].reason


@pytest.mark.parametrize(
    ("method", "error", "words"),
    [
        ("compile", CompilerKilledError("killed"), "killed"),
        ("compile", OSError(28, "No space left on device"), "No space left"),
        ("survey", KeyError("bug"), "internal error"),
    ],
)
def test_a_passing_fault_is_not_held_against_the_model(monkeypatch, method, error, words):
    use_double(monkeypatch)

    def fail(*_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(CompilerDouble, method, fail)
        with pytest.warns(OmepWarning, match=words):
            assert not checked_report(chain("Abs Neg")).regions
        with pytest.raises((CompileError, CacheError), match=words):
            plan_graph(from_model(chain("Abs Neg")), Options(on_error="raise"))
    assert placed(checked_report(chain("Abs Neg"))) == ["Abs Neg"]


@pytest.mark.linux
def test_a_library_truncated_after_it_was_loaded_is_rebuilt(monkeypatch):
    use_double(monkeypatch)
    checked_report(chain("Abs"))
    (library,) = open_cache(None).root.glob("region/*/data/region.so")
    library.write_bytes(b"")
    (region,) = checked_report(chain("Abs")).regions
    assert (region.cache_hit, region.miss_reason) == (False, "its entry was removed or damaged")


def test_a_miss_says_what_changed(monkeypatch):
    def reason(shape, **options):
        return checked_report(chain("Abs Neg", shape=shape), **options).regions[0].miss_reason

    double = use_double(monkeypatch)
    assert reason(("n", 4)) == "this graph has not been compiled here before"
    assert reason((3, 4)) == "the model's shapes or types changed"
    double.version = "2"
    assert reason((3, 4)) == "the compiler's version or flags changed"
    assert reason((3, 4), exclude_ops="Neg") == "the option exclude_ops changed"


def test_exclude_ops_takes_any_case_and_warns_of_what_is_no_op_type(monkeypatch):
    use_double(monkeypatch)
    with warnings.catch_warnings(action="error"):
        assert placed(checked_report(chain("Abs Neg"), exclude_ops="NEG,matmul")) == ["Abs"]
    for _ in ("cold", "warm"):
        with pytest.warns(
            OmepWarning, match="'Sofmax', which is no op type. Did you mean 'Softmax'"
        ):
            assert placed(checked_report(chain("Abs Neg"), exclude_ops="Sofmax")) == ["Abs Neg"]


def test_flags_for_onnx_mlir_that_nothing_reads_are_a_warning(monkeypatch):
    monkeypatch.setattr(CompilerDouble, "name", "embedded")
    use_double(monkeypatch)
    with pytest.warns(OmepWarning, match="Set compiler=onnx-mlir"):
        report = checked_report(chain("Abs"), compiler="auto", compile_options="-O3")
    assert "compile_options" in report.notes[0]


def test_dump_dir_gets_good_and_failed_regions(monkeypatch, tmp_path):
    use_double(monkeypatch, fails_on=("Sin",))
    with pytest.warns(OmepWarning):
        checked_report(chain("Abs Sin"), dump_dir=tmp_path / "dump")
    dumped = {}
    for folder in (tmp_path / "dump").iterdir():
        onnx.checker.check_model(folder / "region.onnx", full_check=True)
        dumped[(folder / "source.txt").read_text()] = (folder / "error.txt").exists()
    assert dumped == {"Abs Sin": True, "Abs": False, "Sin": True}


def test_a_graph_past_the_limits_is_not_even_surveyed():
    double, graph = CompilerDouble(), from_model(chain("Abs"))
    huge = replace(graph, nodes=graph.nodes * (limits.MOST_NODES + 1))
    assert "20,000 nodes" in plan_graph(huge, Options(), double).refusals[0]
    deep = graph
    for _ in range(limits.DEEPEST_NESTING + 1):
        deep = replace(graph, nodes=(replace(graph.nodes[0], attributes={"body": deep}),))
    assert "nests bodies" in plan_graph(deep, Options(), double).refusals[0]
    assert double.surveys == []


@pytest.mark.linux
def test_ctrl_c_stops_compilers_that_run_side_by_side(monkeypatch):
    monkeypatch.setattr(jobs, "usable_cores", lambda: 2)
    both_started = threading.Barrier(
        2, lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT), timeout=100
    )

    def hang(*_):
        time.sleep(0.05)
        both_started.wait()
        run_tool(["sleep", "600"], 600)

    monkeypatch.setattr(CompilerDouble, "compile", hang)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            plan_graph(
                from_model(chain("Abs Sin Neg")), Options(), CompilerDouble(refuses=("Sin",))
            )
    finally:
        signal.signal(signal.SIGINT, usual)
    assert not [t for t in threading.enumerate() if t.name.startswith("omep-compile")]
    assert {path.suffix for path in open_cache(None).root.glob("region/*/*")} == {".lock"}


@pytest.mark.parametrize("seed", range(20))
def test_onnx_runtime_accepts_the_regions_of_a_tangled_graph(monkeypatch, seed):
    use_double(monkeypatch, refuses=("Max",))
    rng = np.random.default_rng(seed)
    nodes = [
        support.node(
            rng.choice(["Add", "Sub", "Max"]),
            [f"v{j}" for j in rng.integers(i + 1, size=2)],
            f"v{i + 1}",
        )
        for i in range(25)
    ]
    read = {name for node in nodes for name in node.input}
    outputs = {node.output[0]: ["n", 4] for node in nodes if node.output[0] not in read}
    report = checked_report(support.model(nodes, {"v0": ["n", 4]}, outputs), on_error="raise")
    assert {node.op_type for node in report.left_on_ort} == {"Max"}
