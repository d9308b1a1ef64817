"""The facade takes and does what ONNX Runtime's class does."""

import inspect
import json
import os
import pickle
import queue
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, RuntimeException

import omep
from omep.errors import OptionError
from tests import support
from tests.provider import models
from tests.provider.processes import run_python
from tests.support import CPU, PROVIDER, node

pytestmark = pytest.mark.filterwarnings("error")
BYTES = models.classifier().SerializeToString()


@pytest.fixture(autouse=True)
def claim_all(monkeypatch):
    monkeypatch.setenv("OMEP_PLACEMENT", "all")
    monkeypatch.setenv("OMEP_COMPILER", "embedded")


@pytest.fixture
def session():
    return support.compiled_session(BYTES)


def test_it_is_a_subclass_with_the_same_parameters():
    def parameters(cls):
        return [(p.name, p.kind, p.default) for p in inspect.signature(cls).parameters.values()]

    assert issubclass(omep.InferenceSession, onnxruntime.InferenceSession)
    assert parameters(omep.InferenceSession) == parameters(onnxruntime.InferenceSession)


@pytest.mark.parametrize("form", [str, Path, Path.read_bytes])
def test_every_form_of_model_opens_in_silence(tmp_path, capfd, form):
    session = omep.InferenceSession(form(models.save(tmp_path)))
    assert session.get_providers() == [PROVIDER, CPU]
    models.check(session)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "arguments",
    [
        {"providers": [(PROVIDER, {"exclude_ops": "Softmax"})]},
        {"providers": ((PROVIDER, {"exclude_ops": ["Softmax"], "dump_dir": None}), CPU)},
        {"providers": [PROVIDER], "provider_options": [{"exclude_ops": "Softmax"}]},
    ],
)
@pytest.mark.parametrize("door", [omep, onnxruntime])
def test_options_arrive_and_leftover_nodes_cause_no_warning(capfd, door, arguments):
    omep.enable()
    session = door.InferenceSession(BYTES, **arguments)
    (left,) = omep.report_of(session).left_on_ort
    assert (left.op_type, "exclude_ops" in left.reason) == ("Softmax", True)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("door", [omep, onnxruntime])
@pytest.mark.parametrize("options", [{"placment": "all"}, {"placement": "al"}])
def test_a_bad_option_raises_and_is_not_retried_on_the_cpu(door, options):
    omep.enable()
    with pytest.raises(OptionError, match="Did you mean"):
        door.InferenceSession(BYTES, providers=[(PROVIDER, options)])


def test_a_provider_added_to_the_session_options_works_and_fails_as_loudly():
    def open_with(options):
        settings = support.session_options(config={"session.disable_cpu_ep_fallback": "1"})
        devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == PROVIDER]
        settings.add_provider_for_devices(devices, options)
        return omep.InferenceSession(BYTES, settings)

    omep.enable()
    models.check(open_with({}))
    with pytest.raises(OptionError, match="Did you mean"):
        open_with({"placement": "al"})


def test_the_report_agrees_with_ort_s_own_record_and_profile(tmp_path):
    settings = support.session_options(config={"session.record_ep_graph_assignment_info": "1"})
    settings.enable_profiling = True
    settings.profile_file_prefix = str(tmp_path / "profile")
    session = omep.InferenceSession(BYTES, settings, [(PROVIDER, {"exclude_ops": "Softmax"})])
    assigned = {
        part.ep_name: sorted(n.op_type for n in part.get_nodes())
        for part in session.get_provider_graph_assignment_info()
    }
    assert assigned == {PROVIDER: ["Add", "Gather", "MatMul"], CPU: ["Softmax"]}
    (region,) = session.report().regions
    assert sorted(n.op_type for n in region.nodes) == assigned[PROVIDER]
    session.run(None, models.feed())
    events = json.loads(Path(session.end_profiling()).read_text())
    assert f"{region.name}_kernel_time" in {event["name"] for event in events}


def test_every_way_to_run(session):
    feed, wanted = models.feed(), models.expected(models.feed())
    support.assert_same_outputs(session.run([], feed), wanted)
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(a) for name, a in feed.items()}
    support.assert_same_outputs(
        [v.numpy() for v in session.run_with_ort_values(["y"], values)], wanted
    )
    results = queue.Queue()
    session.run_async(None, feed, lambda outputs, _, error: results.put((outputs, error)), None)
    outputs, error = results.get(timeout=120)
    assert not error
    support.assert_same_outputs(outputs, wanted)


def test_io_binding_writes_into_the_callers_buffer_and_checks_its_shape(session):
    feed, buffer = models.feed(), np.zeros((4, 10), np.float32)
    binding = session.io_binding()
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y", "cpu", 0, np.float32, [3, 10], buffer.ctypes.data)
    session.run_with_iobinding(binding)
    support.assert_same_outputs([buffer[:3]], models.expected(feed))
    assert not buffer[3].any()
    binding.bind_output("y", "cpu", 0, np.float32, [2, 10], buffer.ctypes.data)
    with pytest.raises(RuntimeError, match="shape"):
        session.run_with_iobinding(binding)


def test_set_providers_goes_both_ways(session):
    session.set_providers([CPU])
    assert (session.get_providers(), session.report().regions) == ([CPU], ())
    session.set_providers([PROVIDER])
    models.check(session)


def test_listed_after_the_cpu_it_takes_nothing_and_says_why():
    report = omep.InferenceSession(BYTES, providers=[CPU, PROVIDER]).report()
    assert not report.regions
    assert "earlier in the list" in report.left_on_ort[0].reason


@pytest.mark.parametrize("placement", ["all", "auto"])
def test_a_weight_that_the_session_options_replace_is_the_one_used(placement):
    value = onnxruntime.OrtValue.ortvalue_from_numpy(support.random(models.WIDTH, 10, seed=9))
    settings, feed = support.session_options(), models.feed()
    settings.add_initializer("w", value)
    session = omep.InferenceSession(BYTES, settings, [(PROVIDER, {"placement": placement})])
    wanted = onnxruntime.InferenceSession(BYTES, settings, [CPU]).run(None, feed)
    assert not np.allclose(wanted, models.expected(feed))
    support.assert_same_outputs(session.run(None, feed), wanted)
    assert session.report().compiled_nodes == (4 if placement == "all" else 0)
    with pytest.raises(pickle.PicklingError, match="add_initializer"):
        pickle.dumps(session)


def test_saving_an_optimised_model_still_works(tmp_path):
    settings = support.session_options()
    settings.optimized_model_filepath = str(tmp_path / "saved.onnx")
    assert "saves an optimised model" in str(omep.InferenceSession(BYTES, settings).report())
    onnx.checker.check_model(tmp_path / "saved.onnx")


@pytest.mark.parametrize(
    "change",
    [
        {"unknown": np.zeros(1)},
        {"x": None},
        {"x": np.zeros((3, models.WIDTH))},
        {"x": np.zeros(models.WIDTH, np.float32)},
        {"x": np.zeros((3, 5), np.float32)},
        {"x": np.zeros((2, models.WIDTH), np.float32)},
        {"ids": support.int64(0, 20, 1)},
        {"ids": support.int64(0, -21, 1)},
        {"ids": support.int64(0, 2**62, -(2**63))},
    ],
    ids=["name", "missing", "type", "rank", "size", "broadcast", "index", "negative", "huge"],
)
def test_bad_input_raises_as_in_ort_and_the_session_lives(monkeypatch, change):
    monkeypatch.setenv("_OMEP_GUARD_PAGES", "end")
    session = support.compiled_session(BYTES)
    feed = {name: a for name, a in {**models.feed(), **change}.items() if a is not None}
    with pytest.raises(Exception) as stock:
        support.ort_session(BYTES).run(None, feed)
    # For shapes that do not fit, older releases raise RuntimeException and newer ones Fail.
    with pytest.raises(Fail if stock.type is RuntimeException else stock.type):
        session.run(None, feed)
    models.check(session)


@pytest.mark.parametrize("model", [b"no model", "no such file.onnx", 7])
def test_a_bad_model_raises_as_in_ort(model):
    with pytest.raises(Exception) as stock:
        onnxruntime.InferenceSession(model)
    with pytest.raises(stock.type):
        omep.InferenceSession(model)


def test_a_warm_start_imports_nothing_heavy_and_starts_no_process(tmp_path, session):
    code = """
        import platform, subprocess, sys, omep
        platform.system()  # ORT asks this, which on Windows starts a process the first time.
        subprocess.Popen = None
        report = omep.InferenceSession(sys.argv[1]).report()
        assert report.regions[0].cache_hit
        print(*sys.modules)
    """
    from omep.provider.library import shim_bytes

    shim_bytes(None)  # An earlier test may have loaded the shim from a cache of its own.
    output, errors = run_python(code, models.save(tmp_path))
    assert not {"onnx", "onnx_ir", "loky", "tqdm", "torch", "google.protobuf"} & set(output.split())
    assert not errors


class TestPickling:
    def test_what_release_0_1_pickled_still_opens(self):
        """The fixture is ``models.classifier`` with Softmax excluded. Never write it again."""
        session = pickle.loads((Path(__file__).parent / "fixtures/session-1.pickle").read_bytes())
        assert session.report().compiled_nodes == 3
        assert session.get_session_options().intra_op_num_threads == 3
        feed = models.feed()
        support.assert_same_outputs(session.run(None, feed), models.expected(feed))

    def test_options_and_settings_travel(self):
        session = support.provider_session(BYTES, threads=3, optimize=False, exclude_ops="Softmax")
        copy = pickle.loads(pickle.dumps(session))
        settings = copy.get_session_options()
        assert settings.intra_op_num_threads == 3
        assert settings.graph_optimization_level.name == "ORT_DISABLE_ALL"
        assert settings.get_session_config_entry("session.intra_op.allow_spinning") == "0"
        assert copy.report().left_on_ort == session.report().left_on_ort != ()

    def test_the_latest_providers_travel(self, session):
        session.set_providers([CPU])
        assert pickle.loads(pickle.dumps(session)).get_providers() == [CPU]

    def test_the_file_need_not_exist_where_it_arrives(self, tmp_path):
        path = models.save(tmp_path)
        pickled = pickle.dumps(omep.InferenceSession(path))
        path.write_bytes(
            support.model([node("Abs", "x", "y")], {"x": [1]}, "y").SerializeToString()
        )
        models.check(pickle.loads(pickled))
        path.unlink()
        models.check(pickle.loads(pickle.dumps(pickle.loads(pickled))))

    def test_external_data_is_found_from_another_folder(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        onnx.save(models.classifier(), "model.onnx", save_as_external_data=True)
        session = omep.InferenceSession("model.onnx")
        os.chdir(tmp_path.parent)
        models.check(pickle.loads(pickle.dumps(session)))

    def test_a_file_that_has_changed_is_refused(self, tmp_path):
        session = omep.InferenceSession(models.save(tmp_path))
        (tmp_path / "model.onnx").write_bytes(b"another model")
        with pytest.raises(pickle.PicklingError, match="has changed"):
            pickle.dumps(session)
