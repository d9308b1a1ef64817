import copy
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import omep.torch
from omep.errors import CompilerNotFoundError, OmepError, OmepWarning, OptionError
from omep.torch._dynamo.backend import register_upstream_name_if_free
from omep.torch._runtime import graph, runner
from omep.torch._runtime.sessions import Session
from omep.torch._settings import parse_settings
from tests.torch.support import (
    STOCK_ORT,
    STRICT,
    close,
    compile_strictly,
    compiled_code_runs,
    fallen_back,
    gradients,
    small_network,
)

ONNX_MLIR = os.environ.get("OMEP_COMPILER_PATH") or shutil.which("onnx-mlir")


def test_a_graph_with_no_result_still_writes_to_its_arguments():
    def drop(x):
        x.sigmoid()

    def add_to(total, x):
        total += x.sigmoid()

    x, total = torch.randn(5, 3), torch.ones(5, 3)
    with compiled_code_runs():
        assert compile_strictly(drop)(x) is None
        assert compile_strictly(add_to)(total, x) is None
    close(total, 1 + x.sigmoid())


@pytest.mark.parametrize("shape", [(), (3, 2)])
def test_rank_0_stays_rank_0_beside_an_unused_input(shape):
    def scaled(ignored, gain, x):
        return (x * gain).exp(), gain * gain

    ignored, x = torch.randn(shape, requires_grad=True), torch.randn(shape)
    results = []
    with compiled_code_runs():
        for function in (compile_strictly(scaled), scaled):
            gain = torch.tensor(0.75, requires_grad=True)
            y, square = function(ignored, gain, x)
            (y.sum() - square).backward()
            results.append((y, square, gain.grad))
    close(*results)
    assert ignored.grad is None


def test_parameters_that_the_loss_does_not_reach_get_no_gradient():
    class Partial(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(9, 6)
            self.fixed = nn.Linear(6, 6).requires_grad_(False)
            self.cut_off, self.idle = nn.Linear(6, 6), nn.Linear(6, 6)

        def forward(self, ids):
            hidden = self.fixed(self.words(ids))
            scores = hidden + self.cut_off(hidden).detach()
            return scores, scores.argmax(1)

    eager = Partial()
    model, ids = copy.deepcopy(eager), torch.tensor([8, 2, 8, 0])
    with compiled_code_runs(in_torch={"embedding_dense_backward"}):
        got, want = compile_strictly(model)(ids), eager(ids)
        got[0].tanh().sum().backward()
    want[0].tanh().sum().backward()
    close(got, want)
    close(gradients(model), gradients(eager))
    assert model.idle.weight.grad is model.cut_off.weight.grad is model.fixed.weight.grad is None


WEIGHT_CHANGES = {
    "in place": lambda layer: layer.weight.mul_(-2),
    "new data": lambda layer: setattr(layer.weight, "data", torch.randn(24, 20)),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(24, 20))),
    "state": lambda layer: layer.load_state_dict(nn.Linear(20, 24).state_dict()),
}


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_each_call_sees_the_current_weights(freeze):
    model, x = small_network(), torch.randn(4, 20)
    compiled = compile_strictly(model, {"freeze": freeze})
    unseen = {} if freeze else {"behind autograd": lambda layer: layer.weight.data[1].add_(3)}
    with compiled_code_runs(graphs=1):
        for change in [lambda layer: None, *WEIGHT_CHANGES.values(), *unseen.values()]:
            change(model[0])
            for _ in range(2):
                close(compiled(x), model(x))


@torch.no_grad()
def test_freeze_packs_the_weights_of_each_module_apart():
    first, second, x = small_network(), small_network(), torch.randn(4, 20)
    compiled = [compile_strictly(model, {"freeze": True}) for model in (first, second)]
    want = first(x), second(x)
    with compiled_code_runs(graphs=1):
        close((compiled[0](x), compiled[1](x)), want)
        # The one kind of write that nothing records shows that the weights are constants.
        first[0].weight.data.zero_()
        close((compiled[0](x), compiled[1](x)), want)


@torch.no_grad()
def test_freeze_leaves_a_buffer_that_the_graph_updates():
    eager = nn.BatchNorm1d(6)
    model = copy.deepcopy(eager)
    compiled = compile_strictly(model, {"freeze": True})
    with compiled_code_runs():
        for x in torch.randn(3, 8, 6):
            close(compiled(x), eager(x))
    close(model.state_dict(), eager.state_dict())


def test_writes_reach_the_callers_tensors_and_nothing_beside_them():
    def update(x, window):
        old = x + 1
        x.mul_(3).tanh_()
        window[:, 1:3] = x[:, :2]
        return old, window.sum(1)

    compiled = compile_strictly(update)
    want = torch.randn(2, 4), torch.randn(4, 5)
    got = copy.deepcopy(want)
    with compiled_code_runs():
        for _ in range(2):
            close(compiled(got[0], got[1][1:3]), update(want[0], want[1][1:3]))
            close(got, want)


def test_results_alias_and_are_laid_out_as_in_eager_mode():
    def views(x):
        y = x.exp()
        return x[1:], y, y.t(), y[:, 2], x.clone(), y.clone(), x.t() + 1, torch.zeros(3)

    x = torch.randn(3, 4)
    compiled = compile_strictly(views)

    def layout(results):
        storages = [tensor.untyped_storage().data_ptr() for tensor in (x, *results)]
        return [storages.index(s) for s in storages], [tensor.stride() for tensor in results]

    with compiled_code_runs():
        for _ in range(2):
            got = compiled(x)
            close(got, views(x))
            assert layout(got) == layout(views(x))
            got[-1].add_(1)


def test_results_outlive_later_calls():
    compiled = compile_strictly(lambda x: x * 2)
    with compiled_code_runs():
        results = [compiled(torch.full((100,), float(n))) for n in range(5)]
    torch._dynamo.reset()
    assert [result[99].item() for result in results] == [0, 2, 4, 6, 8]


@pytest.mark.parametrize("transposed", [False, True])
def test_torch_copies_nothing_on_the_way_in_or_out(transposed):
    x = torch.randn(64, 32).t() if transposed else torch.randn(32, 64)
    compiled = compile_strictly(lambda x: x * 2 + 1)
    compiled(x)
    with compiled_code_runs(), torch.profiler.profile(profile_memory=True) as profile:
        result = compiled(x)
    close(result, x * 2 + 1)
    assert not [event.name for event in profile.events() if event.cpu_memory_usage > 0]
    assert x.untyped_storage().resizable()


def test_strided_and_broadcast_inputs():
    compiled = compile_strictly(lambda a, b: a * b + 1)
    a, b = torch.randn(6, 9)[::2, 1::2], torch.randn(4).expand(3, 4)
    with compiled_code_runs():
        close(compiled(a, b), a * b + 1)


def test_one_pair_of_graphs_serves_every_size():
    eager = small_network()
    model = copy.deepcopy(eager)
    compiled = compile_strictly(model, dynamic=True)
    with compiled_code_runs(graphs=2):
        for shape in [(2, 3, 20), (7, 2, 20), (3, 33, 20)]:
            x = torch.randn(shape)
            got, want = compiled(x), eager(x)
            close(got, want)
            got.square().mean().backward()
            want.square().mean().backward()
            close(gradients(model), gradients(eager))


def test_python_arguments_change_from_call_to_call():
    def shift(x, steps, scale, mode, nothing=None):
        y = x * scale + steps // 2 + steps % 3
        return (y.relu() if mode == "relu" else y), steps + 1, nothing

    compiled, x = compile_strictly(shift), torch.randn(4)
    with omep.torch.explain_context() as metrics:
        for call in [(3, 0.5, "relu"), (5, 1.5, "relu"), (-7, 2.5, "relu"), (9, 0.1, "plain")]:
            close(compiled(x, *call), shift(x, *call))
    assert all("embedded" in facts["run_by"] for facts in metrics.data["graphs"])


def test_an_operator_with_no_onnx_form_runs_between_compiled_segments():
    def mixed(x):
        return (x.exp() + 1).lgamma().tanh() * x

    x = torch.randn(5)
    with compiled_code_runs(in_torch={"lgamma"}) as metrics:
        compiled = compile_strictly(mixed)
        close(compiled(x), mixed(x))
        compiled(x)
    (facts,) = metrics.data["graphs"]
    assert (facts["segments"], facts["regions"]) == (2, 2)
    assert facts["fallbacks"] == [
        {"operator": "aten.lgamma.default", "reason": "it has no ONNX form", "count": 2}
    ]


def test_an_operator_that_onnx_runtime_cannot_load_spoils_nothing_else():
    def mixed(x, flags):
        return x.exp() + flags.max(0).indices

    x, flags = torch.randn(3), torch.eye(3, dtype=torch.bool)
    with compiled_code_runs(in_torch={"max"}) as metrics:
        close(compile_strictly(mixed)(x, flags), mixed(x, flags))
    assert "its export failed" in str(metrics)


def test_custom_operators_and_control_flow_run_in_torch():
    @torch.library.custom_op("omep_tests::reverse", mutates_args=())
    def reverse(x: torch.Tensor) -> torch.Tensor:
        return x.flip(0)

    reverse.register_fake(torch.empty_like)

    def mixed(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (reverse(x * 2),)) + 1

    compiled = compile_strictly(mixed, fullgraph=True)
    with compiled_code_runs(in_torch={"reverse", "cond"}):
        close(compiled(torch.arange(3.0)), torch.tensor([4.0, 2, 0]).sin() + 1)
        close(compiled(-torch.arange(3.0)), torch.tensor([4.0, 2, 0]).cos() + 1)


def test_shapes_that_depend_on_the_data():
    def positives(x):
        return x[(x * 2 > 0).nonzero()[:, 0]] + 1

    compiled = compile_strictly(positives, fullgraph=True)
    with compiled_code_runs(in_torch={"nonzero"}):
        for x in (torch.tensor([1.0, -1, 2]), torch.ones(3)):
            close(compiled(x), positives(x))
    close(compiled(-torch.ones(3)), torch.empty(0))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
@pytest.mark.filterwarnings("ignore:omep leaves")
def test_other_element_types_run_in_torch_exactly(dtype):
    x = torch.randn(3, 4, dtype=dtype)
    with omep.torch.explain_context() as metrics:
        assert torch.equal(compile_strictly(lambda x: x.tanh() * 0.1)(x), x.tanh() * 0.1)
    assert fallen_back(metrics) == {"tanh", "mul"}
    assert f"{dtype} is left to torch" in str(metrics)


@pytest.mark.parametrize("bad", [10, -1])
@torch.no_grad()
def test_a_bad_index_raises_as_in_eager_mode_and_the_graph_stays_usable(bad):
    table = nn.Embedding(10, 4)
    compiled = compile_strictly(lambda ids: table(ids) * 2)
    with pytest.raises(IndexError, match="out of range"):
        compiled(torch.tensor([1, bad]))
    with compiled_code_runs():
        close(compiled(torch.tensor([1, 9])), table.weight[[1, 9]] * 2)


def test_a_run_that_fails_on_good_input_is_repeated_in_torch_and_counted(monkeypatch):
    def broken_double(tensors):
        raise RuntimeError("no luck")

    monkeypatch.setattr(runner, "shared_session", lambda *_: Session(broken_double, "double"))
    x = torch.randn(3, 2)
    with omep.torch.explain_context() as metrics, pytest.warns(OmepWarning, match="no luck"):
        close(compile_strictly(lambda x: x.t().exp() * len(x), dynamic=True)(x), x.t().exp() * 3)
    assert fallen_back(metrics) == {"a whole segment"}


def test_random_numbers_follow_the_seed():
    def noisy(x):
        return nn.functional.dropout(x.exp(), 0.3) + torch.rand_like(x) * torch.randn(8)

    x = torch.randn(6, 8, requires_grad=True)
    results = []
    with compiled_code_runs(in_torch={"bernoulli", "rand_like", "randn"}):
        for function in (compile_strictly(noisy), noisy):
            torch.manual_seed(5)
            y = function(x)
            results.append((y, function(x), torch.autograd.grad(y.sum(), x)))
    close(*results)


@pytest.mark.parametrize("freeze", [False, True])
def test_inference_mode(freeze):
    with torch.inference_mode(), compiled_code_runs():
        model, x = small_network(), torch.randn(4, 20)
        close(compile_strictly(model, {"freeze": freeze})(x), model(x))


def test_calls_from_many_threads():
    compiled = compile_strictly(lambda x: (x @ x).tanh())
    inputs, results = torch.randn(4, 16, 16).unbind(), {}

    def work(index):
        results[index] = [compiled(inputs[index]) for _ in range(50)]

    with compiled_code_runs():
        compiled(inputs[0])
        threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    for index, x in enumerate(inputs):
        close(results[index], [(x @ x).tanh()] * 50)


def test_sessions_follow_torchs_thread_count(monkeypatch):
    seen = []
    make = omep.InferenceSession

    def spy(content, options, **arguments):
        seen.append(options.intra_op_num_threads)
        return make(content, options, **arguments)

    monkeypatch.setattr(omep, "InferenceSession", spy)
    compiled, x = compile_strictly(lambda x: (x @ x).sigmoid() - 0.125), torch.randn(200, 200)
    with compiled_code_runs():
        for threads in (2, 1):
            torch.set_num_threads(threads)
            close(compiled(x), (x @ x).sigmoid() - 0.125)
    assert seen == [2, 1]


@pytest.mark.parametrize("options", [STOCK_ORT, {**STRICT, "exclude_ops": "MatMul"}])
@pytest.mark.linux
def test_torchs_idle_threads_make_way_for_onnx_runtimes(options):
    torch.set_num_threads(2)
    compiled = torch.compile(lambda x: (x @ x).tanh(), backend="omep", options=options)
    x = torch.randn(500, 500) / 20
    want = (x @ x).tanh()
    close(compiled(x), want)
    with_torchs_worker = set(Path("/proc/self/task").iterdir())
    got = compiled(x)
    assert with_torchs_worker - set(Path("/proc/self/task").iterdir())
    close(got, want)


def test_provider_options_reach_the_provider():
    x = torch.randn(4)
    with compiled_code_runs() as metrics:
        compiled = compile_strictly(lambda x: (x * x).tanh(), {"exclude_ops": ["Tanh"]})
        close(compiled(x), (x * x).tanh())
    assert [entry["operator"] for entry in metrics.data["graphs"][0]["left_on_ort"]] == ["Tanh"]


@pytest.mark.onnx_mlir
@pytest.mark.skipif(not ONNX_MLIR, reason="onnx-mlir is neither on PATH nor in OMEP_COMPILER_PATH")
def test_onnx_mlir_compiles_both_directions():
    eager, x = small_network(), torch.randn(4, 20)
    model = copy.deepcopy(eager)
    compiled = compile_strictly(model, {"compiler_path": ONNX_MLIR, "compile_options": "-O3"})
    with omep.torch.explain_context() as metrics:
        compiled(x).square().sum().backward()
    eager(x).square().sum().backward()
    close(gradients(model), gradients(eager))
    assert [facts["run_by"] for facts in metrics.data["graphs"]] == [["onnx-mlir"]] * 2


def test_a_missing_onnx_mlir_is_an_error(tmp_path):
    options = {"compiler_path": tmp_path / "onnx-mlir", "compile_options": "-O3"}
    with pytest.raises(CompilerNotFoundError):
        torch.compile(lambda x: x + 1, backend="omep", options=options)(torch.ones(2))


@pytest.mark.parametrize("opset", [17, 18, 23])
@torch.no_grad()
def test_target_opset_and_dump_dir(opset, tmp_path):
    import onnx

    model, x, folder = small_network(), torch.randn(4, 20), tmp_path / "a b" / "c"
    options = {**STOCK_ORT, "target_opset": opset, "dump_dir": folder}
    close(torch.compile(model, backend="omep", options=options)(x), model(x))
    (path,) = folder.glob("inference_*.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert [(entry.domain, entry.version) for entry in onnx.load(path).opset_import] == [
        ("", opset)
    ]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"freez": True}, "Did you mean 'freeze'"),
        ({"freeze": "maybe"}, "True or False"),
        ({"placement": "al"}, "all"),
        ({"target_opset": 9}, "from 17"),
        ({"providers": ["NoSuchProvider"]}, "has no NoSuchProvider"),
        ({"providers": [3]}, "names or"),
    ],
)
def test_a_bad_option_names_its_cause(options, words):
    with pytest.raises(OptionError, match=words):
        omep.torch.onnxmlir_backend(torch.fx.symbolic_trace(nn.ReLU()), [], options=options)


def test_programs_for_onnx_mlirs_package_need_only_another_import(monkeypatch):
    import omep.torch as torch_onnxmlir

    monkeypatch.setattr(torch_onnxmlir.config, "session_cache_limit", 200, raising=False)
    options = STRICT | {"compiler_image_name": None}
    for backend in ("onnxmlir", torch_onnxmlir.onnxmlir_backend):
        with compiled_code_runs():
            compiled = torch.compile(lambda x: x * 2, backend=backend, options=options)
            close(compiled(torch.ones(100)), torch.full((100,), 2.0))
    assert parse_settings({"compiler_image_name": "a/b:c"}).options.compiler_image == "a/b:c"


def test_another_package_keeps_upstreams_name(monkeypatch):
    registry, entry_point_double = torch._dynamo.backends.registry, object()
    monkeypatch.setitem(registry._BACKENDS, "onnxmlir", entry_point_double)
    monkeypatch.delitem(registry._COMPILER_FNS, "onnxmlir")
    register_upstream_name_if_free()
    assert "onnxmlir" not in registry._COMPILER_FNS
    monkeypatch.setitem(registry._COMPILER_FNS, "onnxmlir", close)
    with pytest.raises(RuntimeError, match="belongs to tests"):
        omep.torch.register_onnxmlir_backend()


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(0, 1).chunk(2, -1)[0],
        lambda x: x.permute(2, 0, 1)[::3, 1:],
        lambda x: x[:1].transpose(1, 2).expand(3, -1, -1),
    ],
    ids=["gaps", "steps", "broadcast"],
)
def test_dropout_of_a_view_draws_eager_modes_mask(view):
    def thinned(x):
        return nn.functional.dropout(view(x), 0.5)

    x, results = torch.randn(4, 6, 10, requires_grad=True), []
    for function in (torch.compile(thinned, backend="omep", options=STOCK_ORT), thinned):
        torch.manual_seed(1)
        results.append(function(x))
    close(*results)


def test_forward_mode_tangents_are_carried():
    model, x, direction = small_network(), torch.randn(4, 20), torch.randn(4, 20)
    compiled = torch.compile(model, backend="omep", options=STOCK_ORT)
    with torch.no_grad(), omep.torch.explain_context() as metrics:
        compiled(x)
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, direction)
            close(*(forward_ad.unpack_dual(call(dual)) for call in (compiled, model)))
            with pytest.raises(OmepError, match="forward-mode"):
                omep.torch.ONNXMLIRTorch(model, STOCK_ORT)(dual)
    assert fallen_back(metrics) == {"a whole graph"}


def test_a_graph_that_runs_mostly_in_torch_warns_once(monkeypatch, recwarn):
    monkeypatch.setattr(graph, "_warned_of", set())
    x = torch.randn(3)
    torch.compile(
        lambda x: (x + 1).lgamma().exp().digamma() * 2, backend="omep", options=STOCK_ORT
    )(x)
    for function in (lambda x: x.sin() * 2, lambda x: x.cos() * 2):
        torch.compile(function, backend="omep")(x.double())
    (message,) = [str(entry.message) for entry in recwarn if entry.category is OmepWarning]
    assert "2 of a graph's 2 operators" in message
    assert "torch.float64 is left to torch. Convert the model" in message
