import json
import os
import subprocess
import sys

import pytest
import torch

import omep.torch
from omep.torch._dynamo import aot
from omep.torch._export import store
from tests.torch.support import STOCK_ORT, close

PROGRAM = """
import json, sys, torch

model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh())
compiled = torch.compile(model, backend="omep", options={"placement": "all", "on_error": "raise"})
x = torch.randn(3, 8)
with sys.modules["omep.torch"].explain_context() as metrics:
    got = compiled(x)
    gradients = torch.autograd.grad(got.sum(), model[0].weight)
torch.testing.assert_close(got, model(x))
torch.testing.assert_close(gradients, torch.autograd.grad(model(x).sum(), model[0].weight))
print(json.dumps({**metrics.data, "exporter_loaded": "onnxscript" in sys.modules}))
"""


def test_a_second_process_neither_exports_nor_compiles(tmp_path):
    """Neither imports omep, and each draws other weights."""
    environment = {**os.environ, "TORCHONNXMLIR_CACHE_DIR": str(tmp_path)}
    first, second = (
        json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment))
        for _ in range(2)
    )

    def origins(run):
        return [(g["source"], g["regions"], g["regions_from_cache"]) for g in run["graphs"]]

    assert origins(first) == [("export", 1, 0)] * 2
    assert origins(second) == [("disk", 1, 1)] * 2
    assert (first["exporter_loaded"], second["exporter_loaded"]) == (True, False)
    assert second["summary"]["cache_dir"] == str(tmp_path)


def source_of(function, x, **options):
    torch._dynamo.reset()
    with omep.torch.explain_context() as metrics:
        close(torch.compile(function, backend="omep", options=STOCK_ORT | options)(x), function(x))
    return metrics.data["graphs"][0]["source"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(omep.torch.config, "cache_dir", tmp_path / "chosen")
    monkeypatch.setenv("TORCHONNXMLIR_CACHE_DIR", str(tmp_path / "outranked"))
    return tmp_path / "chosen"


def test_the_key_covers_constants_types_shapes_layouts_and_settings(cache):
    x = torch.randn(3, 3)
    assert source_of(lambda x: x * 2, x) == "export"
    assert source_of(lambda other_name: other_name * 2, x) == "disk"
    assert source_of(lambda x: x.mul(2), x) == "memory"
    assert source_of(lambda x: x * 3, x) == "export"
    for other in (x.int(), x[:2], x.t()):
        assert source_of(lambda x: x * 2, other) == "export"
    assert source_of(lambda x: x * 2, x, target_opset=18) == "export"
    assert [path.name for path in cache.parent.iterdir()] == ["chosen"]


def test_graphs_that_share_an_entry_keep_their_own_constant_tensors(cache):
    x = torch.randn(3)
    assert source_of(lambda x: x * torch.tensor([1.0, 2, 3]), x) == "export"
    assert source_of(lambda x: x * torch.tensor([4.0, 5, 6]), x) == "memory"


def test_a_stored_trace_is_used_only_for_the_same_graph(cache, monkeypatch):
    x = torch.randn(3)
    source_of(lambda x: x[1:].sin() + torch.tensor(2.0), x)
    source_of(lambda x: x[1:].sin() + 2, x)
    monkeypatch.setattr(aot, "aot_autograd", None)
    source_of(lambda x: x[1:].sin() + torch.tensor(2.0), x)
    source_of(lambda y: y[1:].sin() + 2, x)
    for other in (
        lambda x: x[2:].sin() + 2,
        lambda x: x[1:].cos() + 2,
        lambda x: x[1:].sin() + 2.5,
    ):
        with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="not callable"):
            source_of(other, x)


def test_a_stored_trace_serves_other_sizes_of_a_dynamic_axis(cache, monkeypatch):
    def head(x):
        return x[:2].sum() + x.repeat(x.shape[0], 1).exp()

    def run(size):
        x = torch.randn(size)
        close(compiled(x), head(x))

    compiled = torch.compile(head, backend="omep", options=STOCK_ORT, dynamic=True)
    run(6)
    torch._dynamo.reset()
    monkeypatch.setattr(aot, "aot_autograd", None)
    run(10)
    run(14)


def test_a_stored_trace_is_not_used_where_its_guards_fail(cache, monkeypatch):
    """The decomposition, a test double, looks at a size that dynamo does not."""
    table = {torch.ops.aten.exp.default: lambda x: x + 1 if x.shape[0] > 5 else x - 1}
    monkeypatch.setattr(aot, "decomposition_table", lambda *_: table)
    for process, sizes in enumerate([(7,), (3, 8), (9, 4), (2, 6)]):
        torch._dynamo.reset()
        if process == 2:
            monkeypatch.setattr(aot, "aot_autograd", None)
        compiled = torch.compile(lambda x: x.exp(), backend="omep", options=STOCK_ORT, dynamic=True)
        for size in sizes:
            assert compiled(torch.zeros(size)).tolist() == [1 if size > 5 else -1] * size


def test_a_damaged_entry_is_exported_again(cache):
    x = torch.randn(3)
    source_of(torch.tanh, x)
    store._memory.clear()
    assert source_of(torch.tanh, x) == "disk"
    (model,), (trace,) = cache.rglob("*.onnx"), cache.rglob("*.pickle")
    for path in (model, trace):
        path.write_bytes(path.read_bytes()[:-9])
    store._memory.clear()
    assert source_of(torch.tanh, x) == "export"
