"""The real onnxruntime-genai, on a tiny decoder of the test's own."""

import json
import subprocess
import sys

import numpy as np
import pytest

import omep
from omep.errors import CompiledModelError, OmepWarning, OptionError
from omep.provider import plugin
from omep.session import enablement
from omep.session.reports import creation_of
from tests import support
from tests.provider import models
from tests.provider.processes import environment
from tests.session.genai_folder import (
    write_folder,
)
from tests.support import PROVIDER

og = pytest.importorskip("onnxruntime_genai")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OMEP_PLACEMENT", "all")
    monkeypatch.setenv("OMEP_COMPILER", "embedded")
    monkeypatch.setattr(enablement, "_own_sessions_spared", False)
    omep.enable()
    return write_folder(tmp_path)


def on_omep(folder, overlay=None, **options):
    config = og.Config(str(folder))
    config.clear_providers()
    config.append_provider(PROVIDER)
    for key, value in options.items():
        config.set_provider_option(PROVIDER, key, value)
    if overlay:
        config.overlay(json.dumps({"model": {"decoder": overlay}}))
    return og.Model(config)


def start(model, prompts, **search):
    parameters = og.GeneratorParams(model)
    parameters.set_search_options(batch_size=len(prompts), **search)
    generator = og.Generator(model, parameters)
    generator.append_tokens(np.array(prompts, np.int32))
    return generator


def logits_of(generator, steps):
    found = []
    for _ in range(steps):
        found.append(generator.get_logits().copy())
        generator.generate_next_token()
    return found


def compiled_op_types(model):
    return {n.op_type for region in omep.report_of(model).regions for n in region.nodes}


@pytest.mark.parametrize("shares_cache", [True, False])
@pytest.mark.parametrize("prompts", [[[3, 9, 27]], [[5, 6, 7, 8], [4, 2, 0, 0], [9, 9, 9, 0]]])
def test_the_name_selects_the_provider_and_batches_generate_as_on_ort(
    folder, prompts, shares_cache
):
    ours, stock = on_omep(folder), og.Model(str(folder))
    assert {"Gather", "MatMul"} <= compiled_op_types(ours)
    assert not compiled_op_types(stock)
    found, wanted = (
        logits_of(start(model, prompts, past_present_share_buffer=shares_cache), 8)
        for model in (ours, stock)
    )
    support.assert_same_outputs(found, wanted, atol=1e-4)


def test_rewinding_forgets_the_later_tokens(folder):
    def rewound(model):
        generator = start(model, [[3, 9, 27, 5]])
        logits_of(generator, 6)
        generator.rewind_to(2)
        generator.append_tokens(np.array([[7, 8]], np.int32))
        return logits_of(generator, 4)

    fresh = logits_of(start(og.Model(str(folder)), [[3, 9, 7, 8]]), 4)
    support.assert_same_outputs(rewound(on_omep(folder)), fresh, atol=1e-4)


def test_each_copy_of_ort_has_its_own_shim_and_both_run_side_by_side(folder):
    before, generator = support.compiled_session(models.classifier()), start(on_omep(folder), [[3]])
    for session in (before, support.compiled_session(models.classifier())):
        generator.generate_next_token()
        models.check(session)
    shim = plugin.registered()._shim
    assert shim._handle != plugin.register_with(og, None, None)._shim._handle
    with pytest.raises(RuntimeError, match="serves another ONNX Runtime"):
        og.register_execution_provider_library("Twice", shim._name)
    models.check(before)


def test_options_and_threads_arrive_and_a_mistake_raises_as_itself(folder):
    model = on_omep(folder, {"session_options": {"intra_op_num_threads": 3}}, exclude_ops="Gather")
    assert "Gather" not in compiled_op_types(model) != set()
    assert creation_of(model).pool_size == 3
    with pytest.raises(OptionError, match="Did you mean"):
        on_omep(folder, placment="all")


def test_a_folder_that_was_compiled_ahead(folder):
    from omep.cli.main import main

    assert main(["compile", str(folder / "model.onnx"), "-o", str(folder / "ahead.onnx")]) == 0
    with pytest.raises(CompiledModelError, match="trust_compiled_model"):
        on_omep(folder, {"filename": "ahead.onnx"})
    ours = on_omep(folder, {"filename": "ahead.onnx"}, trust_compiled_model="1")
    assert "MatMul" in compiled_op_types(ours)
    found, wanted = (logits_of(start(m, [[3, 9]]), 3) for m in (ours, og.Model(str(folder))))
    support.assert_same_outputs(found, wanted, atol=1e-4)


def test_where_the_provider_cannot_load_the_model_runs_on_ort(folder, monkeypatch):
    monkeypatch.setattr(plugin, "unsupported_platform", lambda: "this system is a double")
    with pytest.warns(OmepWarning, match="is a double"):
        model = on_omep(folder)
    assert len(logits_of(start(model, [[3]]), 2)) == 2


def test_every_model_for_the_cpu_gets_it_when_all_are_to(folder, monkeypatch):
    monkeypatch.setenv("OMEP_ENABLE", "all")
    config = og.Config(str(folder))
    config.append_provider("cpu")
    assert compiled_op_types(og.Model(config))
    assert compiled_op_types(og.Model(config))


def test_omep_run_needs_no_edit(folder):
    (folder / "app.py").write_text("""
import sys, onnxruntime_genai as og
model = og.Model(sys.argv[1])
generator = og.Generator(model, og.GeneratorParams(model))
generator.append_tokens([3, 9, 27])
while not generator.is_done():
    generator.generate_next_token()
print(generator.get_sequence(0).tolist())
""")
    plain, ours = (
        subprocess.run(
            [sys.executable, *runner, folder / "app.py", folder],
            env=environment(OMEP_ENABLE=0),
            capture_output=True,
            text=True,
            check=True,
        )
        for runner in ((), ("-m", "omep", "run"))
    )
    assert len(json.loads(plain.stdout)) == 32
    assert ours.stdout == plain.stdout
    assert "nodes compiled" in ours.stderr.splitlines()[-1]
