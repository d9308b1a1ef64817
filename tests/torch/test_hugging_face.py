import contextlib
import copy

import pytest
import torch

from omep.torch import ONNXMLIRTorch
from tests.torch.support import STRICT, close, compiled_code_runs

transformers = pytest.importorskip("transformers")


@pytest.fixture
def recipes(monkeypatch):
    monkeypatch.setenv("OMEP_PLACEMENT", "all")
    monkeypatch.setenv("OMEP_ON_ERROR", "raise")
    with torch._dynamo.config.patch(specialize_float=False):
        yield pytest.importorskip("examples.hugging_face")


@contextlib.contextmanager
def nothing_recompiles():
    with torch.compiler.set_stance("fail_on_recompile"), compiled_code_runs() as metrics:
        yield metrics


def pretrained(kind, name):
    """One layer of it, which compiles as the whole does."""
    try:
        return kind(name, device="cpu", config_kwargs={"num_hidden_layers": 1})
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def test_the_recipe_for_generate(recipes):
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    eager = transformers.LlamaForCausalLM(config).eval()
    model = copy.deepcopy(eager)
    recipes.compile_generator(model)
    how = {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False}
    with nothing_recompiles() as metrics:
        for length in (2, 8, 33):
            ids = torch.randint(3, 50, (1, length))
            prompt = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            close(model.generate(**prompt, **how), eager.generate(**prompt, **how))
    assert metrics.data["summary"]["total_inference_calls"] == 18


def test_the_recipe_for_whisper(recipes):
    config = transformers.WhisperConfig(
        d_model=16,
        max_source_positions=20,
        num_mel_bins=8,
        **{f"{part}_layers": 1 for part in ("encoder", "decoder")},
        **{f"{part}_attention_heads": 2 for part in ("encoder", "decoder")},
        **{f"{part}_ffn_dim": 24 for part in ("encoder", "decoder")},
    )
    eager = transformers.WhisperForConditionalGeneration(config).eval()
    model, features = copy.deepcopy(eager), torch.randn(1, 8, 40)
    recipes.compile_whisper(model)
    with nothing_recompiles():
        close(*(each.generate(features, max_new_tokens=7) for each in (model, eager)))


@pytest.mark.parametrize("task", ["encode", "predict"])
def test_the_recipes_for_sentence_transformers(task, recipes):
    library = pytest.importorskip("sentence_transformers")
    inputs = ["A cat sleeps on the mat.", "Yes", "Compilers translate programs, slowly."]
    if task == "encode":
        eager, recipe = pretrained(library.SentenceTransformer, recipes.EMBEDDER), "embedder"
    else:
        eager, recipe = pretrained(library.CrossEncoder, recipes.RANKER), "ranker"
        inputs = [("Who sleeps?", text) for text in inputs]
    model = copy.deepcopy(eager)
    getattr(recipes, f"compile_{recipe}")(model)
    with nothing_recompiles():
        for batch in (inputs, inputs[1:2], inputs[:1] * 5):
            close(getattr(model, task)(batch), getattr(eager, task)(batch))


@torch.no_grad()
def test_an_encoder_with_padding_is_one_region():
    config = transformers.DistilBertConfig(dim=32, hidden_dim=64, n_heads=2, n_layers=1)
    model = transformers.DistilBertModel(config).eval()
    ids = torch.randint(100, (2, 9))
    mask = (torch.arange(9) < torch.tensor([[9], [4]])).long()
    with compiled_code_runs(graphs=1) as metrics:
        got = torch.compile(model, backend="omep", options=STRICT)(ids, attention_mask=mask)
    close(got[0], model(ids, attention_mask=mask)[0])
    (graph,) = metrics.data["graphs"]
    assert (graph["regions"], graph["left_on_ort"]) == (1, [])


@torch.no_grad()
def test_the_wrapper_returns_a_key_value_cache():
    config = transformers.GPT2Config(n_embd=32, n_head=2, n_layer=1)
    model = transformers.GPT2Model(config).eval()
    wrapped = ONNXMLIRTorch(model, STRICT)
    with compiled_code_runs(graphs=2):
        for length in (5, 7, 11):
            ids = torch.randint(100, (2, length))
            got, want = (
                call(ids, attention_mask=torch.ones_like(ids)) for call in (wrapped, model)
            )
            close(got.last_hidden_state, want.last_hidden_state)
            close(got.past_key_values.layers[0].keys, want.past_key_values.layers[0].keys)
