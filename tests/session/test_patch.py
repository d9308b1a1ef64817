"""Stock sessions in a process in which omep has patched ONNX Runtime's class."""

import onnx
import onnxruntime
import pytest

import omep
from tests import support
from tests.provider.doubles import MODEL, run, use_double
from tests.provider.processes import run_python
from tests.support import CPU, PROVIDER


@pytest.fixture(autouse=True)
def after_one_session(monkeypatch):
    use_double(monkeypatch)
    support.compiled_session(MODEL)


def placed_on(settings):
    """A stock session, and the providers that ONNX Runtime says its nodes went to."""
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = onnxruntime.InferenceSession(MODEL.SerializeToString(), settings)
    assert run(session, 1) == [2.5]
    return session, [part.ep_name for part in session.get_provider_graph_assignment_info()]


@pytest.mark.parametrize("policy", ["DEFAULT", "PREFER_CPU", "MAX_PERFORMANCE"])
def test_a_selection_policy_does_not_ask_for_the_provider(policy, monkeypatch):
    monkeypatch.setenv("OMEP_PLACEMENT", "a mistake that is no concern of this session")
    settings = support.session_options()
    policies = onnxruntime.OrtExecutionProviderDevicePolicy
    settings.set_provider_selection_policy(getattr(policies, policy))
    session, providers = placed_on(settings)
    assert providers == session.get_providers() == [CPU]
    assert "not among" in str(omep.report_of(session))


@pytest.mark.parametrize("target", ["bytes", "file", "stream"])
def test_a_selection_policy_leaves_it_out_of_a_compiled_model(target, tmp_path, monkeypatch):
    monkeypatch.setenv("OMEP_PLACEMENT", "all")
    settings = support.session_options()
    settings.set_provider_selection_policy(onnxruntime.OrtExecutionProviderDevicePolicy.PREFER_CPU)
    compiler = onnxruntime.ModelCompiler(settings, MODEL.SerializeToString(), True)
    path = tmp_path / "compiled.onnx"
    if target == "file":
        compiler.compile_to_file(str(path))
    elif target == "bytes":
        path.write_bytes(compiler.compile_to_bytes())
    else:
        with path.open("wb") as file:
            compiler.compile_to_stream(file.write)
    assert [n.op_type for n in onnx.load(path).graph.node] == [n.op_type for n in MODEL.graph.node]


def ours_of(devices, *_):
    return [device for device in devices if device.ep_name == PROVIDER]


@pytest.mark.parametrize(
    "ask",
    [
        lambda settings: settings.set_provider_selection_policy_delegate(ours_of),
        lambda settings: settings.add_provider_for_devices(
            ours_of(onnxruntime.get_ep_devices()), {}
        ),
        lambda settings: settings.add_provider(PROVIDER, {}),
    ],
    ids=["delegate", "device", "name"],
)
def test_session_options_can_ask_for_it(ask):
    ask(settings := support.session_options())
    session, providers = placed_on(settings)
    assert providers == [PROVIDER]
    assert omep.report_of(session).compiled_nodes == 1


def test_only_a_session_has_a_report():
    with pytest.raises(TypeError, match="not a session"):
        omep.report_of("model.onnx")


def test_without_the_private_method_there_is_one_warning_and_ort_runs():
    code = """
        import inspect, onnxruntime
        module = inspect.getmodule(onnxruntime.InferenceSession)
        exec(inspect.getsource(module).replace("_create_inference_session", "_new"), vars(module))
        onnxruntime.InferenceSession = module.InferenceSession
        import omep
        from tests.provider.doubles import MODEL, run
        omep.enable()
        for providers in (None, ["OnnxMlirProvider"]):
            session = omep.InferenceSession(MODEL.SerializeToString(), providers=providers)
            print(*session.get_providers(), *run(session, 1))
    """
    output, errors = run_python(code)
    assert output == f"{CPU} 2.5\n" * 2
    assert errors.count("Warning") == errors.count("_create_inference_session") == 1
