import pytest
import torch

from omep.torch import ONNXMLIRTorch
from tests.torch.support import STRICT, close, compiled_code_runs

transformers = pytest.importorskip("transformers")


def pretrained(kind, name):
    try:
        return kind.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def test_greedy_generation_gives_eager_modes_tokens():
    name = "distilbert/distilgpt2"
    model = pretrained(transformers.AutoModelForCausalLM, name).eval()
    prompt = pretrained(transformers.AutoTokenizer, name)("A compiler turns", return_tensors="pt")
    how = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": model.config.eos_token_id}
    want = model.generate(**prompt, **how)
    model.forward = torch.compile(model.forward, backend="omep", options=STRICT)
    with compiled_code_runs() as metrics:
        assert model.generate(**prompt, **how).tolist() == want.tolist()
    assert metrics.data["summary"]["total_inference_calls"] == 12
    assert metrics.data["summary"]["unique_graphs"] <= 3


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
