"""What Linux builds for Windows, run by Windows' ONNX Runtime under Wine. ``.ci/wine`` runs it."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.provider import models
from tests.provider.processes import ROOT, environment

PYTHON = os.environ.get("OMEP_WINE_PYTHON")
pytestmark = [pytest.mark.linux, pytest.mark.skipif(not PYTHON, reason="run .ci/wine")]

IN_SCRATCH = """
import os, runpy, sys
os.environ["TMP"] = "C:/scratch"
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""
WITH_OMEP = """
import sys
sys.path.insert(0, sys.argv[1])
import numpy, omep
providers = [("OnnxMlirProvider", {"trust_compiled_model": 1})]
session = omep.InferenceSession(sys.argv[2], providers=providers)
assert session.report().compiled_nodes == 4
print("y:", *session.run(None, {"ids": [1, 1], "x": numpy.ones((2, 48), "f")})[0].flat[:8])
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wine")
    compiling = ["compile", models.save(folder), "--placement", "all", "--cpu", "portable"]
    for words in (["library", "-o", "omep.dll"], [*compiling, "-o", "模型.onnx"]):
        argv = [sys.executable, "-m", "omep", *words, "--target", "windows-x86_64"]
        subprocess.run(argv, cwd=folder, env=environment(), check=True)
    return folder


def assert_prints_the_answer(folder, *arguments):
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "OMEP"))}
    argv = ["wine", PYTHON, *arguments]
    done = subprocess.run(argv, cwd=folder, env=variables, input="", capture_output=True, text=True)
    assert (done.returncode, "Warning" in done.stderr) == (0, False), done.stderr
    (wanted,) = models.expected({"ids": np.ones(2, np.int64), "x": np.ones((2, 48), np.float32)})
    np.testing.assert_allclose(np.float32(done.stdout.split()[1:]), wanted.flat[:8], 1e-4, 1e-7)


def test_the_library_runs_the_model_with_no_omep_and_clears_old_code_away(folder):
    (temporary := Path(os.environ["WINEPREFIX"], "drive_c", "scratch")).mkdir(exist_ok=True)
    (temporary / "omep-region-old.dll").touch()
    example = ROOT / "examples" / "standalone" / "run.py"
    assert_prints_the_answer(folder, "-c", IN_SCRATCH, example, "omep.dll", "模型.onnx")
    (left,) = temporary.glob("omep-region-*")
    assert left.read_bytes()[:2] == b"MZ"


def test_omep_runs_the_model(folder):
    assert_prints_the_answer(folder, "-c", WITH_OMEP, ROOT, "模型.onnx")
