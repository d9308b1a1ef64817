"""Whatever goes wrong around a session ends in right answers or in one clear error."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import onnxruntime
import pytest

import omep
from omep.errors import CacheError, CompileError, CompilerNotFoundError, OmepWarning
from omep.native import toolchain
from omep.planning import planner
from tests import support
from tests.provider import doubles
from tests.provider.processes import environment, finish, run_python, start_python

#: Prints how many nodes were compiled, once the answers have proved right.
CHECK = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
from tests import support
from tests.provider import doubles
import pytest
doubles.use_double(pytest.MonkeyPatch())
session = support.provider_session(doubles.MODEL, on_error="fallback")
assert doubles.run(session, 1) == [2.5]
print(session.report().compiled_nodes)
"""


@pytest.fixture
def hanging_compiler(tmp_path, monkeypatch):
    """A double of the C compiler that never ends. The result is the file of its process id."""
    omep.enable()
    (tmp_path / "zig").write_text(f"#!/bin/sh\necho $$ > '{tmp_path}/pid'\nexec sleep 600\n")
    (tmp_path / "zig").chmod(0o700)
    toolchain.toolchain_identity()
    monkeypatch.setattr(toolchain, "_package", lambda: tmp_path)
    monkeypatch.setenv("OMEP_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "pid"


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_ended(pid_file):
    return not Path("/proc", pid_file.read_text().strip()).exists()


@pytest.mark.parametrize("door", [omep, onnxruntime])
@pytest.mark.linux
def test_ctrl_c_stops_the_compiler_and_leaves_the_cache_sound(
    hanging_compiler, default_sigint, monkeypatch, tmp_path, door
):
    def press():
        wait_for(lambda: hanging_compiler.exists() and hanging_compiler.read_text())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    doubles.use_double(monkeypatch)
    threading.Thread(target=press).start()
    with pytest.raises(KeyboardInterrupt):
        door.InferenceSession(doubles.MODEL.SerializeToString(), providers=[support.PROVIDER])
    assert has_ended(hanging_compiler)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    monkeypatch.undo()
    session = doubles.scripted_session(
        monkeypatch, cache_dir=tmp_path / "cache", on_error="fallback"
    )
    assert doubles.run(session, 1) == [2.5]


@pytest.mark.linux
def test_a_hanging_compiler_is_ended_and_ort_answers(hanging_compiler):
    with pytest.warns(OmepWarning) as warned:
        session = support.provider_session(doubles.MODEL, compile_timeout=0.3, on_error="fallback")
    assert len(warned) == 1
    assert has_ended(hanging_compiler)
    assert (doubles.run(session, 1), session.report().regions) == ([2.5], ())


def test_a_missing_c_compiler_is_one_message(tmp_path):
    _, errors = run_python(
        "import sys; sys.modules['ziglang'] = None\n" + CHECK, OMEP_CACHE_DIR=tmp_path
    )
    assert errors.count("pip install ziglang") == 1


def test_a_warm_cache_needs_no_c_compiler_and_a_miss_then_runs_on_ort(tmp_path):
    assert run_python(CHECK, OMEP_CACHE_DIR=tmp_path) == ("1\n", "")
    without = "import sys; sys.modules['ziglang'] = None\n" + CHECK
    assert run_python(without, OMEP_CACHE_DIR=tmp_path) == ("1\n", "")
    shutil.rmtree(next(tmp_path.glob("*/region")))
    output, errors = run_python(without, OMEP_CACHE_DIR=tmp_path)
    assert (output, errors.count("pip install ziglang")) == ("0\n", 1)


def test_a_missing_onnx_mlir_is_an_error_never_a_fallback(tmp_path):
    options = {"compiler": "onnx-mlir", "compiler_path": tmp_path / "none", "on_error": "fallback"}
    with pytest.raises(CompilerNotFoundError):
        support.provider_session(doubles.MODEL, **options)


def test_a_bug_in_the_planner_leaves_the_model_on_ort(monkeypatch):
    monkeypatch.setattr(planner, "plan_graph", lambda *_, **__: int("bug"))
    with pytest.warns(OmepWarning, match="ValueError"):
        assert doubles.run(support.provider_session(doubles.MODEL, on_error="fallback"), 1) == [2.5]
    with pytest.raises(CompileError, match="ValueError"):
        support.provider_session(doubles.MODEL)


def test_a_cold_start_raises_no_warning_of_python_s(tmp_path):
    code = """
        from tests import support
        from tests.provider import doubles
        assert doubles.run(support.compiled_session(doubles.MODEL), 1) == [2.5]
    """
    strict = {"PYTHONWARNINGS": "error", "PYTHONWARNDEFAULTENCODING": "1"}
    assert run_python(code, OMEP_CACHE_DIR=tmp_path, **strict) == ("", "")


@pytest.mark.parametrize(
    "target",
    ["creation.physical_cores", "provider.claim_host_nodes", "graph_reader.read_fusion"],
)
def test_an_exception_in_a_callback_comes_out_as_itself(monkeypatch, target):
    doubles.use_double(monkeypatch)
    monkeypatch.setattr(f"omep.provider.{target}", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        support.provider_session(doubles.MODEL, threads=0)


@pytest.mark.linux
def test_a_kill_in_the_middle_of_a_compile_harms_no_later_process(tmp_path):
    victim = start_python(CHECK, OMEP_CACHE_DIR=tmp_path)
    wait_for(lambda: any(tmp_path.glob("*/shim/*/partial-*")))
    victim.kill()
    finish(victim, -signal.SIGKILL)
    assert run_python(CHECK, OMEP_CACHE_DIR=tmp_path) == ("1\n", "")
    assert not any(tmp_path.rglob("partial-*"))


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def open_to_all(path):
    path.chmod(0o666)


@pytest.mark.parametrize("damage", [cut_short, open_to_all])
@pytest.mark.linux
def test_a_library_that_is_damaged_or_not_private_is_rebuilt(tmp_path, monkeypatch, damage):
    living = doubles.scripted_session(monkeypatch, cache_dir=tmp_path)
    (library,) = tmp_path.glob("*/region/*/data/*.so")
    damage(library)
    session = doubles.scripted_session(monkeypatch, cache_dir=tmp_path)
    assert not session.report().regions[0].cache_hit
    assert doubles.run(session, 1) == doubles.run(living, 1) == [2.5]


def test_a_cache_shared_by_different_cpus_keeps_their_code_apart(tmp_path, monkeypatch):
    from omep.native.cpu import host_cpu, named_cpu

    if host_cpu() == named_cpu("portable"):
        pytest.skip("this CPU is the plainest of its kind")
    hits = []
    for cpu in ("host", "portable", "host"):
        monkeypatch.setenv("OMEP_CPU", cpu)
        session = support.compiled_session(doubles.MODEL, cache_dir=tmp_path)
        assert doubles.run(session, 1) == [2.5]
        hits.append(session.report().regions[0].cache_hit)
    assert hits == [False, False, True]


def test_a_cache_that_refuses_writes_leaves_the_model_on_ort(monkeypatch):
    def refuse(_):
        raise CacheError("No space left on device")

    monkeypatch.setattr(planner, "open_cache", refuse)
    with pytest.warns(OmepWarning, match="No space"):
        assert doubles.run(support.provider_session(doubles.MODEL, on_error="fallback"), 1) == [2.5]


@pytest.mark.parametrize(("mount", "compiled"), [("size=16k", None), ("ro", "1"), ("noexec", "1")])
@pytest.mark.linux
def test_a_cache_on_a_full_read_only_or_noexec_disk(tmp_path, mount, compiled):
    """The disk is a tmpfs in a mount namespace of the test's own."""

    script = 'mount -t tmpfs -o "$1,mode=700" none "$2" && shift 2 && exec "$@"'
    for name in ("disk", "temporary"):
        (tmp_path / name).mkdir()
    mounted = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        script,
        "sh",
        mount,
        tmp_path / "disk",
    ]
    if (
        not shutil.which("unshare")
        or subprocess.run([*mounted, "true"], capture_output=True).returncode
    ):
        pytest.skip("this machine does not let a test mount a disk of its own")
    variables = environment(OMEP_CACHE_DIR=tmp_path / "disk", TMPDIR=tmp_path / "temporary")
    done = subprocess.run(
        [*mounted, sys.executable, "-c", CHECK], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    if compiled:
        assert done.stdout.strip() == compiled
    else:
        assert done.stdout.strip() == "1" or done.stderr.count("OmepWarning") == 1


# Wine grants terabytes to ORT's arena as it tries ever smaller sizes, and runs out of memory.
@pytest.mark.linux
def test_an_output_too_large_for_memory_is_an_error_and_the_session_lives():
    model = support.model(
        [support.node("Expand", "x shape", "y")], {"x": [1], "shape": support.int64(1, 1)}, "y"
    )
    session, x = support.compiled_session(model), support.random(1)
    for size in (2**26, 2**40):
        with pytest.raises(Exception, match=r"alloc|overflow|too large"):
            session.run(None, {"x": x, "shape": support.int64(size, size)})
    assert session.run(None, {"x": x, "shape": support.int64(2, 3)})[0].shape == (2, 3)
