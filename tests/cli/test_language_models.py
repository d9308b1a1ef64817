"""The commands on a folder of the real onnxruntime-genai."""

import pytest

from tests.cli.test_bad_input import LFS_POINTER, assert_one_line
from tests.planning.doubles import use_double
from tests.session.genai_folder import write_folder

pytest.importorskip("onnxruntime_genai")
BRIEFLY = ("--seconds", 0.01, "--threads", 1, "--prompt-tokens", 8, "--placement", "all")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tiny model").mkdir()
    return write_folder(tmp_path / "tiny model")


def test_bench_gives_tokens_a_second(omep, folder, warm_cache):
    outcome = omep("bench", folder, *BRIEFLY, "--json")
    result = outcome.json
    assert (outcome.status, result["prompt_tokens"], result["largest_error"] < 1e-5) == (0, 8, True)
    assert {region["compiler"] for region in result["report"]["regions"]} == {"embedded"}
    for phase in ("prompt", "generation"):
        rates = result[phase]["tokens_per_second"]
        assert min(rates["ort"], rates["omep"], result[phase]["speedup"]["ratio"]) > 0
    text = omep("bench", folder / "genai_config.json", *BRIEFLY).out
    assert "prompt tokens/s  generation tokens/s" in text


def test_wrong_logits_fail_bench_and_verify(omep, folder, monkeypatch):
    use_double(monkeypatch, mistakes={"Add": "Sub"}, refuses=("GroupQueryAttention",))
    outcome = omep("bench", folder, *BRIEFLY)
    assert (outcome.status, "The answers differ" in outcome.out) == (1, True)
    assert [one["op_type"] for one in omep("verify", folder, "--json").json["mismatches"]] == [
        "Add"
    ]


def test_what_does_not_fit_a_folder_is_named(omep, folder, model):
    assert_one_line(omep("bench", folder), "room for a prompt of 31 tokens, not 128")
    assert_one_line(omep("bench", folder, "--dim", "batch=2"), "a folder takes --prompt-tokens")
    assert_one_line(omep("bench", model, *BRIEFLY), "is for a folder of onnxruntime-genai")
    (folder / "data").write_bytes(LFS_POINTER)
    assert_one_line(omep("bench", folder, *BRIEFLY), "data is a git-lfs pointer")
    (folder / "model.onnx").unlink()
    assert_one_line(omep("explain", folder), "model.onnx, which is missing")
    (folder / "genai_config.json").write_text('{"model": {},}')
    assert_one_line(omep("bench", folder), "line 1 column 14")
    (folder / "genai_config.json").write_text('{"model": {}}')
    assert_one_line(omep("bench", folder), "has no entry 'decoder'")
