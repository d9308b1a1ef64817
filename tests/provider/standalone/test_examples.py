"""The programs of examples/standalone, on a machine with no omep."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from tests import support
from tests.provider import models
from tests.provider.processes import ROOT
from tests.provider.standalone import doubles
from tests.provider.standalone.stock import bare_python, borrow, run_bare
from tests.session.genai_folder import WORDS, write_folder

EXAMPLES = ROOT / "examples" / "standalone"

pytestmark = pytest.mark.linux


def assert_prints_the_answer(done):
    (wanted,) = models.expected({"ids": np.ones(2, np.int64), "x": np.ones((2, 48), np.float32)})
    name, *numbers = done.stdout.split()
    assert (name, done.stderr) == ("y:", "")
    np.testing.assert_allclose(np.float32(numbers), wanted.flat[:8], rtol=1e-4)


def test_the_c_program(library, classifier, tmp_path):
    if not (os.environ.get("OMEP_ORT_HEADERS") and shutil.which("cc")):
        pytest.skip("needs cc, and OMEP_ORT_HEADERS: a folder with ONNX Runtime's C headers")
    (header,) = Path(os.environ["OMEP_ORT_HEADERS"]).rglob("onnxruntime_c_api.h")
    runtime = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*"))
    (tmp_path / "libonnxruntime.so.1").symlink_to(runtime)
    flags = "-Wall", "-Werror", f"-I{header.parent}", f"-Wl,-rpath,{tmp_path}"
    subprocess.run(["cc", EXAMPLES / "run.c", *flags, runtime, "-o", tmp_path / "run"], check=True)
    assert_prints_the_answer(run_bare(tmp_path / "run", library, classifier))

    # In C, ONNX Runtime itself checks the compatibility string.
    model = onnx.load(classifier)
    model.metadata_props[0].value = "format=2;abi=2;code=windows-x86_64"
    onnx.save(model, tmp_path / "foreign.onnx")
    errors = run_bare(tmp_path / "run", library, tmp_path / "foreign.onnx", status=1).stderr
    assert "it needs windows-x86_64" in errors
    assert "not supported by execution provider" in errors


def test_without_memfd_libraries_load_from_a_temporary_folder(stock_python, library, tmp_path):
    doubles.build(tmp_path, "memfd_double.so", "int memfd_create(void) { return -1; }")
    (scratch := tmp_path / "scratch").mkdir()
    argv = stock_python, EXAMPLES / "run.py", library, tmp_path / "model.onnx"
    preload = {"LD_PRELOAD": tmp_path / "memfd_double.so"}
    for files in (doubles.region(tmp_path, 7), doubles.region_with_companions(tmp_path, 7)):
        (tmp_path / "model.onnx").write_bytes(doubles.model_of(files))
        assert run_bare(*argv, TMPDIR=scratch, **preload).stdout.split()[-1] == "7.0"
        assert not [path for path in scratch.iterdir() if path.name.startswith("omep")]
    assert "cannot write /dev/null/nowhere" in run_bare(*argv, status=1, **preload).stderr


def test_the_steps_of_the_dockerfile(command, tmp_path, monkeypatch):
    """No engine runs. A stage is a folder, and its `pip install` links to what is installed."""
    text = (EXAMPLES / "Dockerfile").read_text()
    assert text[text.index("FROM") :] in (ROOT / "docs" / "standalone.md").read_text()
    (context := tmp_path / "context").mkdir()
    for path in ROOT.iterdir():
        (context / path.name).symlink_to(path)
    models.save(context)
    monkeypatch.setenv("OMEP_PLACEMENT", "all")
    monkeypatch.setenv("OMEP_COMPILER", "embedded")
    roots, done = {}, None
    for line in text.splitlines():
        match shlex.split(line, comments=True):
            case ["FROM", _, *named]:
                root = roots[named[-1] if named else ""] = tmp_path / f"stage{len(roots)}"
                python, has_omep = bare_python(root / "python"), False
            case ["WORKDIR", path]:
                (here := root / path.lstrip("/")).mkdir()
                monkeypatch.chdir(here)
            case ["COPY", *sources, target]:
                stage = sources[0].partition("--from=")[2]
                for source in sources[bool(stage) :]:
                    found = (roots[stage] if stage else context) / source.lstrip("/")
                    (here / target).mkdir(parents=True, exist_ok=True)
                    for path in found.iterdir() if found.is_dir() else [found]:
                        (here / target / path.name).symlink_to(path.resolve(strict=True))
            case ["RUN", "pip", "install", "onnxruntime"]:
                borrow(root / "python", "onnxruntime", "numpy")
            case ["RUN", "pip", "install", source]:
                has_omep = (here / source / "omep" / "cli" / "main.py").is_file()
            case ["RUN", "mkdir", path]:
                (here / path).mkdir()
            case ["RUN", "omep", *words] if has_omep:
                command(*words)
            case ["CMD", *_]:
                done = run_bare(python, *json.loads(line.removeprefix("CMD"))[1:], cwd=here)
            case other:
                assert other in ([], ["USER", "nobody"])
    assert [node.op_type for node in onnx.load("compiled.onnx").graph.node] == ["EPContext"]
    assert_prints_the_answer(done)


def write_tokenizer(folder):
    """One token for each letter."""
    letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"[: WORDS - 1]
    vocabulary = {token: index for index, token in enumerate(["<|endoftext|>", *letters])}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    added = [{"id": 0, "content": "<|endoftext|>", "special": True}]
    (folder / "tokenizer.json").write_text(json.dumps({"model": model, "added_tokens": added}))
    names = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
    settings = {"tokenizer_class": "GPT2Tokenizer", **names}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def test_the_compiled_genai_folder(library, compile_ahead, tmp_path):
    og = pytest.importorskip("onnxruntime_genai")
    (source := tmp_path / "source").mkdir()
    write_tokenizer(write_folder(source))
    folder = compile_ahead(source, tmp_path / "compiled")
    assert [n.op_type for n in onnx.load(folder / "model.onnx").graph.node] == ["EPContext"]
    assert support.PROVIDER in (folder / "genai_config.json").read_text()

    model = og.Model(str(source))
    tokenizer, settings = og.Tokenizer(model), og.GeneratorParams(model)
    settings.set_search_options(max_length=25, min_length=0)
    generator = og.Generator(model, settings)
    generator.append_tokens(tokenizer.encode("hello"))
    while not generator.is_done():
        generator.generate_next_token()
    wanted = tokenizer.decode(generator.get_sequence(0))
    assert len(wanted) > 10
    shutil.rmtree(source)
    python = bare_python(tmp_path / "stock", "onnxruntime-genai", "onnxruntime", "numpy")
    assert (
        run_bare(python, EXAMPLES / "generate.py", library, folder, "hello").stdout == f"{wanted}\n"
    )
