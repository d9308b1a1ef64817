"""The hook and ``omep.enable``. tests/test_packaging.py covers the file that installs it."""

import platform
from types import SimpleNamespace

import onnxruntime
import pytest

import omep
from omep.errors import OmepError, OmepWarning
from omep.session import enablement, opening, selection
from omep.session.preload import hook, hook_file
from tests import support
from tests.provider.doubles import MODEL, run, use_double
from tests.provider.processes import run_python
from tests.support import CPU, PROVIDER

INSTALL = "from omep.session.preload.hook import install; install(); install()\n"


def test_importing_omep_loads_nothing():
    output, _ = run_python("import sys, omep; print(*sys.modules)")
    loaded = set(output.split())
    assert not loaded & {"numpy", "onnx", "onnxruntime", "torch", "ctypes", "subprocess"}
    ours = {name for name in loaded if name.startswith("omep")}
    assert ours == {"omep", "omep._version", "omep._forks"}


def test_the_file_of_release_0_1_still_installs_the_hook_and_reads_as_enabled(
    tmp_path, monkeypatch
):
    line = (
        "import os; (os.environ.get('OMEP_ENABLE') or '1').lower() in ('0', 'false', 'no', 'off') "
        "or exec('try: from omep.provider.hook import install"
        "\\nexcept ImportError: pass\\nelse: install()')\n"
    )
    listed = "import onnxruntime; print(*onnxruntime.get_available_providers())"
    assert PROVIDER in run_python(line + listed)[0].split()
    (tmp_path / "omep.pth").write_text(line)
    monkeypatch.setattr(hook_file, "installed_path", lambda: tmp_path / "omep.pth")
    assert hook_file.is_enabled()
    hook_file.set_enabled(False)
    assert not hook_file.is_enabled()
    assert PROVIDER not in run_python((tmp_path / "omep.pth").read_text() + listed)[0].split()


@pytest.mark.parametrize(
    "first",
    [
        "import importlib.util; importlib.util.find_spec('onnxruntime')",
        "from onnxruntime.capi import _pybind_state",
        "import omep; omep.InferenceSession",
        "import omep.provider.verification",
    ],
)
def test_the_hook_works_however_onnxruntime_comes_to_be_imported(first):
    code = f"{INSTALL}{first}\nimport onnxruntime; print(*onnxruntime.get_available_providers())"
    output, errors = run_python(code)
    assert PROVIDER in output.split()
    assert not errors


@pytest.mark.parametrize(
    ("sabotage", "cause"),
    [
        ("import sys; sys.modules['xxhash'] = None", "xxhash"),
        pytest.param(
            "import platform; platform.machine = lambda: 'riscv64'",
            "riscv64",
            marks=pytest.mark.linux,
        ),
    ],
)
def test_a_provider_that_cannot_load_is_one_message(sabotage, cause):
    _, errors = run_python(f"{INSTALL}{sabotage}\nimport onnxruntime")
    assert errors.count("cannot load") == 1
    assert cause in errors
    assert "Traceback" not in errors


@pytest.mark.parametrize(
    ("target", "name", "value", "cause"),
    [
        (platform, "machine", lambda: "riscv64", "this is linux-riscv64"),
        (onnxruntime, "__version__", "1.24.4", "too old"),
    ],
)
@pytest.mark.linux
def test_where_it_cannot_run_it_says_so_once_and_ort_runs(monkeypatch, target, name, value, cause):
    monkeypatch.setattr(target, name, value)
    monkeypatch.setattr(opening, "_warned", set())
    with pytest.warns(OmepWarning, match=cause) as warned:
        made = [omep.InferenceSession(MODEL.SerializeToString()) for _ in range(2)]
    assert len(warned) == 1
    assert made[1].get_providers() == [CPU]
    assert cause in str(made[1].report())
    assert run(made[1], 1) == [2.5]
    with pytest.raises(OmepError, match=cause):
        support.provider_session(MODEL)


class TestEverySession:
    @pytest.fixture(autouse=True)
    def hook_takes_all(self, monkeypatch):
        use_double(monkeypatch)
        monkeypatch.setenv("OMEP_ENABLE", "all")
        monkeypatch.setattr(enablement, "_own_sessions_spared", False)
        hook.activate()

    @pytest.mark.parametrize(
        "arguments",
        [
            {},
            {"providers": [CPU]},
            {"providers": [(CPU, {"arena_extend_strategy": "kSameAsRequested"})]},
            {"providers": [CPU], "provider_options": [{}]},
            {"providers": [CPU, PROVIDER]},
        ],
    )
    def test_the_provider_goes_first(self, arguments):
        session = onnxruntime.InferenceSession(MODEL.SerializeToString(), **arguments)
        assert type(session) is onnxruntime.InferenceSession
        assert session.get_providers() == [PROVIDER, CPU]
        assert omep.report_of(session).regions
        assert run(session, 1) == [2.5]

    @pytest.mark.parametrize("available", [True, False])
    def test_only_an_accelerator_that_is_there_counts(self, monkeypatch, available):
        listed = ["CUDAExecutionProvider"] * available + [CPU]
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: listed)
        wanted = [("CUDAExecutionProvider", {}), (CPU, {})]
        assert (
            selection._is_plain_cpu_session(SimpleNamespace(_sess_options=None), wanted)
            != available
        )

    def test_a_session_that_saves_its_model_is_left_alone(self, tmp_path):
        settings = support.session_options()
        settings.optimized_model_filepath = str(tmp_path / "saved.onnx")
        session = onnxruntime.InferenceSession(MODEL.SerializeToString(), settings, [CPU])
        assert session.get_providers() == [CPU]
        assert (tmp_path / "saved.onnx").exists()

    def test_a_session_that_forbids_compiling_is_left_alone(self):
        settings = support.session_options(config={"session.disable_model_compile": "1"})
        session = onnxruntime.InferenceSession(MODEL.SerializeToString(), settings, [CPU])
        assert (session.get_providers(), run(session, 1)) == ([CPU], [2.5])

    def test_a_session_with_a_selection_policy_gets_it_too(self):
        settings = support.session_options()
        settings.set_provider_selection_policy(onnxruntime.OrtExecutionProviderDevicePolicy.DEFAULT)
        session = onnxruntime.InferenceSession(MODEL.SerializeToString(), settings)
        assert omep.report_of(session).regions

    def test_the_reference_of_verify_stays_on_ort(self, monkeypatch):
        use_double(monkeypatch, run="y[0] = 0;")
        session = support.compiled_session(MODEL, verify=1)
        with pytest.warns(OmepWarning, match="disagrees"):
            assert run(session, 1) == [2.5]
