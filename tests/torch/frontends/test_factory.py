import copy
import json

import onnx
import onnxruntime
import pytest
import torch

from omep.errors import OptionError
from omep.torch import create_compiled_model, explain_context, get_fused_aten_ops_dispatcher
from tests.torch.support import close, gradients, small_network

RUN_BY = {
    "eager": set(),
    "dynger": set(),
    "omep": {"embedded"},
    "debug": {"onnx.reference"},
    **{name: {"onnxruntime"} for name in ("ort", "backort", "ort+", "custom", "plug")},
}


@pytest.mark.parametrize("backend", RUN_BY)
def test_each_back_end_trains(backend, monkeypatch, capsys):
    monkeypatch.setenv("OMEP_PLACEMENT", "all")
    eager, x = small_network(), torch.randn(4, 20)
    model = copy.deepcopy(eager)
    with explain_context() as metrics:
        got = create_compiled_model(model, backend)(x)
        got.square().sum().backward()
    eager(x).square().sum().backward()
    close((got, gradients(model)), (eager(x), gradients(eager)))
    assert {name for graph in metrics.data["graphs"] for name in graph["run_by"]} == RUN_BY[backend]
    assert ("-> float32[4, 24]" in capsys.readouterr().out) == (backend == "dynger")


def test_inductor_is_torchs_own():
    compiled = create_compiled_model(small_network(), "inductor")
    assert compiled.get_compiler_config()["cpu_backend"] == "cpp"


def exported(backend, model=None, **arguments):
    model, x = model or small_network(), torch.randn(4, 20)
    torch._dynamo.reset()
    compiled, storage = create_compiled_model(model, backend, return_storage=True, **arguments)
    with torch.no_grad():
        close(compiled(x), model(x))
    (instance,) = storage["instance"]
    return instance["onnx"]


def op_types(model):
    return [node.op_type for node in model.graph.node]


def test_the_pattern_arguments_pick_the_rewrites(tmp_path):
    def function(x):
        return x.relu().relu()

    assert op_types(exported("ort", function)) == ["Relu", "Relu"]
    assert op_types(exported("ort+", function, dump_patterns=tmp_path)) == ["Relu"]
    assert [json.loads(path.read_text()) for path in tmp_path.iterdir()] == [{"successive_relu": 1}]
    assert op_types(exported("ort+", function, enable_pattern=["all"])) == ["Relu"]
    for without in ({"disable_pattern": "successive_relu"}, {"enable_pattern": "add_0,sub_0"}):
        assert op_types(exported("ort+", function, **without)) == ["Relu", "Relu"]
    assert op_types(exported("ort+", function, optimize=False)) == ["Relu", "Relu"]


def test_opset_names_dumps_and_dynamic_sizes(tmp_path, capsys):
    prefix = tmp_path / "new" / "net"
    model = exported("ort", target_opset=19, use_dynamic=True, dump_prefix=prefix, verbose=1)
    assert model.opset_import[0].version == 19
    assert model.graph.output[0].type.tensor_type.shape.dim[0].dim_param
    assert [onnx.load(path) for path in prefix.parent.glob("net_*.onnx")] == [model]
    assert "[ort] inference_" in capsys.readouterr().out
    assert model.graph.input[0].name == "input0"
    assert exported("ort", rename_inputs=False, ort_optimize=False).graph.input[0].name != "input0"


def test_fused_attention_stays_an_aten_node():
    def attend(x):
        heads = x.view(1, 2, 2, 20)
        return torch.nn.functional.scaled_dot_product_attention(heads, heads, heads) + 1

    assert "ATen" in op_types(exported("ort", attend, use_fused_aten_ops=True))
    assert "Softmax" in op_types(exported("ort", attend))


def test_the_dispatchers_conversions_serve_torchs_exporter():
    class Attend(torch.nn.Module):
        def forward(self, x):
            return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(x, x, x)[0]

    table = get_fused_aten_ops_dispatcher()
    assert torch.ops.aten._scaled_dot_product_efficient_attention_backward.default in table
    program = torch.onnx.export(
        Attend().eval(), (torch.ones(1, 2, 3, 8),), custom_translation_table=table, verbose=False
    )
    assert "ATen" in op_types(program.model_proto)


def test_opset_17_has_the_axes_of_a_reduction_as_attributes():
    def function(x):
        padded = torch.nn.functional.pad(x, (1, 2))
        return torch.nn.functional.gelu(padded - padded.mean(1, keepdim=True)).amax(0)

    model = exported("ort", function, target_opset=17, processor="cpu", order_algorithm=None)
    onnx.checker.check_model(model, full_check=True)
    assert model.opset_import[0].version == 17
    assert {"Pad", "ReduceMean", "ReduceMax"} <= set(op_types(model))


@pytest.mark.parametrize(
    ("backend", "arguments", "words"),
    [
        ("ortmodule", {}, "Use 'ort'"),
        ("omep", {"processor": "CPU,CUDA"}, "is for the CPU"),
        ("ort", {"order_algorithm": "RANDOM"}, "can only be 'NONE'"),
        ("tvm", {}, "Unknown back end"),
        ("ort+", {"enable_pattern": "add0"}, "Did you mean 'add_0'"),
        ("trt", {}, "has no TensorrtExecutionProvider"),
    ],
)
def test_what_cannot_work_says_why(backend, arguments, words):
    if backend == "trt" and "TensorrtExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("this onnxruntime has TensorRT")
    with pytest.raises(OptionError, match=words):
        create_compiled_model(small_network(), backend, **arguments)
