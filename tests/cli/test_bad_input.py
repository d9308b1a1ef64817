import numpy as np
import onnx
import pytest

from omep.cli.main import COMMANDS

MODEL_COMMANDS = ["bench", "explain", "verify", "tune"]


def assert_one_line(outcome, words):
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1), outcome
    assert words in outcome.err


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(omep, command):
    outcome = omep(command, "--help")
    assert outcome.status == 0
    assert f"example:\n  omep {command}" in outcome.out


@pytest.mark.parametrize("command", MODEL_COMMANDS)
def test_what_is_no_model(omep, command, tmp_path):
    (tmp_path / "text.onnx").write_text("Not a model at all.\n")
    (tmp_path / "empty.onnx").touch()
    assert_one_line(omep(command, "absent.onnx"), "there is no file absent.onnx")
    assert_one_line(omep(command, "text.onnx"), "text.onnx is not an ONNX model")
    assert_one_line(omep(command, "empty.onnx"), "empty.onnx is not an ONNX model")
    assert_one_line(omep(command, tmp_path), "is a folder")
    assert_one_line(omep(command, "hf:owner/repository"), "hf:OWNER/REPOSITORY/PATH")


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 90387606\n"


@pytest.mark.parametrize("command", [["explain"], ["bench"], ["compile", "-o", "out.onnx"]])
def test_a_download_that_went_wrong_is_named(omep, model, tmp_path, command):
    whole = model.read_bytes()
    for content, words in [
        (LFS_POINTER, "is a git-lfs pointer"),
        (LFS_POINTER.replace(b"\n", b"\r\n"), "is a git-lfs pointer"),
        (b"\n\n<!DOCTYPE html>\n<html><title>model.onnx at main</title>", "is a web page"),
        (b"GGUF\x03\0\0\0", "is a GGUF file"),
        (whole[:500], "is cut short or damaged: it has 500 bytes"),
        (whole[:-6], "is cut short"),
    ]:
        (tmp_path / "bad.onnx").write_bytes(content)
        assert_one_line(omep(*command, "bad.onnx"), f"bad.onnx {words}")
    onnx.save(onnx.load(model), "m.onnx", save_as_external_data=True, location="m.data")
    (tmp_path / "m.data").write_bytes(bytes(100))
    assert_one_line(omep(*command, "m.onnx"), "it has 100 bytes, and the model needs 1,024")
    (tmp_path / "m.data").write_bytes(LFS_POINTER)
    assert_one_line(omep(*command, "m.onnx"), "m.data is a git-lfs pointer")
    (tmp_path / "m.data").unlink()
    assert_one_line(omep(*command, "m.onnx"), "m.data, which is missing")


@pytest.mark.parametrize("command", MODEL_COMMANDS)
@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"xs": np.zeros((1, 16), np.float32)}, "Did you mean 'x'?"),
        ({"x": np.zeros((1, 16))}, "x is float64, but the model takes float32"),
        ({"x": np.zeros((1, 15), np.float32)}, "x has shape [1, 15]"),
        ({"x": np.zeros(16, np.float32)}, "x has shape [16]"),
        ({"x": np.array([{}])}, "cannot read inputs.npz"),
    ],
)
def test_inputs_that_do_not_fit(omep, model, command, arrays, words):
    np.savez("inputs.npz", **arrays)
    assert_one_line(omep(command, model, "--inputs", "inputs.npz"), words)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--dim", "batch=8"], "Did you mean 'batch_size'?"),
        (["--dim", "batch_size=-1"], "NAME=SIZE"),
        (["--shape", "x=2x3"], "x has shape [2, 3]"),
        (["--inputs", "absent.npz"], "there is no file"),
        (["--inputs", "my model.onnx"], "is not an .npz file"),
        (["--placement", "al"], "Did you mean 'all'?"),
        (["--seconds", "0"], "above 0"),
        (["--compiler-path", "absent"], "onnx-mlir"),
    ],
)
def test_bad_flags(omep, model, flags, words):
    assert_one_line(omep("bench", model, *flags), words)


@pytest.mark.linux
def test_the_page_never_replaces_the_model(omep, model, tmp_path):
    before = model.read_bytes()
    (tmp_path / "link.html").symlink_to(model)
    for page in (model, "link.html"):
        assert_one_line(omep("explain", model, "--html", page), "is an input")
    assert_one_line(omep("explain", model, "--html", "absent/page.html"), "no folder")
    assert model.read_bytes() == before
