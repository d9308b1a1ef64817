"""``startup=background``, with the real compiler in a real child process."""

import copy
import gc
import os
import pickle
import queue
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import omep
from omep.errors import OmepWarning
from omep.native.cache import open_cache
from omep.session import enablement
from omep.session.background import changeover
from tests import support
from tests.provider.processes import run_python
from tests.support import CPU, PROVIDER, node

WEIGHTS = support.random(40)
X = support.random(40, seed=1)
MODEL = support.model([node("Mul", "x w", "y")], {"x": [40]}, {"y": [40]}, {"w": WEIGHTS})
OPTIONS = {"startup": "background", "placement": "all", "compiler": "embedded"}


@pytest.fixture(scope="module")
def cache_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def plans_forgotten(cache_folder, monkeypatch):
    """Every test misses the cache, but only the first waits for the C compiler."""
    omep.enable()
    monkeypatch.setenv("OMEP_CACHE_DIR", str(cache_folder))
    monkeypatch.setattr(enablement, "_own_sessions_spared", False)
    cache = open_cache(None)
    for slot in cache.slots():
        assert slot.kind != "plan" or cache.remove(slot)
    yield
    finish_all()


@pytest.fixture
def go(monkeypatch):
    """No compile starts until this is set."""
    event, compile_now = threading.Event(), changeover._Changeover._compile

    def compile_later(*arguments):
        assert event.wait(100)
        compile_now(*arguments)

    monkeypatch.setattr(changeover._Changeover, "_compile", compile_later)
    yield event
    event.set()


def finish_all():
    for pending in list(changeover._pending):
        pending.join()


def start(model=None, settings=None, door=omep, **options):
    model = model or MODEL.SerializeToString()
    return door.InferenceSession(model, settings, [(PROVIDER, OPTIONS | options)])


def is_right(session):
    return np.array_equal(session.run(None, {"x": X})[0], X * WEIGHTS)


def test_ort_answers_first_and_all_that_the_caller_holds_lasts_through_the_change(go):
    settings = support.session_options(threads=3)
    session = start(settings=settings)
    assert (session.report().state, session.report().regions) == ("compiling", ())
    assert "in the background" in str(session.report())
    settings.intra_op_num_threads = 1
    y, binding, results = np.zeros_like(X), session.io_binding(), queue.Queue()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    session.run_async(None, {"x": X}, lambda outputs, *_: results.put(outputs[0]), None)
    pickled = pickle.dumps(session)

    go.set()
    while session.report().state == "compiling":
        assert is_right(session)
        time.sleep(0.002)
    assert (session.report().state, session.report().compiled_nodes) == ("ready", 1)
    assert session.get_session_options().intra_op_num_threads == 3
    y[:] = 0
    session.run_with_iobinding(binding)
    assert is_right(session)
    np.testing.assert_array_equal([y, results.get(timeout=100)], [X * WEIGHTS] * 2)
    assert pickle.loads(pickled).report().compiled_nodes == 1, "a warm cache needs no wait"


def test_a_stock_session_changes_over_and_frees_the_old_one(go, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(copy.deepcopy(MODEL), "model.onnx", save_as_external_data=True, size_threshold=0)
    session = start("model.onnx", door=onnxruntime)
    old, whole = weakref.ref(session._sess), weakref.ref(session)
    os.chdir(tmp_path.parent)
    go.set()
    finish_all()
    gc.collect()
    assert (omep.report_of(session).compiled_nodes, old()) == (1, None)
    assert session.get_providers() == [PROVIDER, CPU]
    assert is_right(session)
    del session
    assert whole() is None


def test_a_failed_compile_is_one_warning_and_ort_goes_on(tmp_path):
    with pytest.warns(OmepWarning, match="in the background.*did not finish") as warned:
        session = start(cache_dir=tmp_path, compile_timeout=0.001, on_error="raise")
        finish_all()
    assert len(warned) == 1
    assert session.report().state == "failed"
    assert is_right(session)


def test_a_model_that_has_changed_on_disk_is_not_swapped_in(go, tmp_path):
    onnx.save(MODEL, path := tmp_path / "model.onnx")
    session = start(path)
    other = support.model(MODEL.graph.node, {"x": [40]}, {"y": [40]}, {"w": -WEIGHTS})
    path.unlink()
    onnx.save(other, path)
    with pytest.warns(OmepWarning, match="has changed"):
        go.set()
        finish_all()
    assert is_right(session)


def test_set_providers_calls_the_change_off(go):
    session = start()
    session.set_providers([CPU])
    go.set()
    finish_all()
    assert session.get_providers() == [CPU]


def test_a_session_with_weights_in_its_options_waits():
    model = copy.deepcopy(MODEL)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "nowhere")
    model.graph.initializer[0].ClearField("raw_data")
    settings = support.session_options()
    settings.add_external_initializers(["w"], [onnxruntime.OrtValue.ortvalue_from_numpy(WEIGHTS)])
    session = start(model.SerializeToString(), settings)
    assert session.report().compiled_nodes == 1
    assert "hold weights" in session.report().notes[0]
    assert is_right(session)


PROGRAM = """
import os, signal, time
import psutil
from tests.session.background.test_changeover import is_right, start
session = start()
assert session.report().state == "compiling" and is_right(session)
"""


@pytest.mark.linux
def test_with_an_empty_cache_a_fork_changes_over_too_though_its_parent_exits(tmp_path):
    code = """
if os.fork() == 0:
    signal.alarm(200)
    while is_right(session) and session.report().state == "compiling":
        time.sleep(0.05)
    print(session.report().state, session.report().compiled_nodes, flush=True)
    os._exit(0)
"""
    assert run_python(PROGRAM + code, OMEP_CACHE_DIR=tmp_path)[0] == "ready 1\n"


@pytest.mark.linux
def test_an_exit_during_the_compile_leaves_no_process_and_no_file(tmp_path):
    code = """
def workers():
    return [one.pid for one in psutil.Process().children() if "-m" in one.cmdline()]
while not workers():
    time.sleep(0.01)
print(*workers())
"""
    (temporary := tmp_path / "temporary").mkdir()
    output, errors = run_python(PROGRAM + code, OMEP_CACHE_DIR=tmp_path / "cache", TMPDIR=temporary)
    assert not Path("/proc", output.strip()).exists()
    assert (errors, list(temporary.glob("omep-*"))) == ("", [])
