import signal
import subprocess
import sys

import pytest

from tests.provider import models
from tests.provider.processes import environment

APP = """
import multiprocessing, sys
import numpy
from onnxruntime import InferenceSession

def work(_):
    session = InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    assert type(session) is InferenceSession
    session.run(None, {"ids": numpy.arange(2), "x": numpy.zeros((2, 48), "f")})
    return session.get_providers()[0]

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(work(0), *pool.map(work, [0]))
    sys.exit(7)
"""


def test_an_unmodified_program_and_its_worker_are_compiled(omep, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    models.save(tmp_path)
    (tmp_path / "app.py").write_text(APP)
    outcome = omep("run", "--placement", "all", "--compiler", "embedded", "app.py")
    assert (outcome.status, outcome.out) == (7, "OnnxMlirProvider OnnxMlirProvider\n")
    progress, summary = outcome.err.splitlines()
    assert "compiling 4 nodes" in progress
    assert "model.onnx (2 sessions): 4 of 4 nodes compiled in 1 region by the embedded" in summary


@pytest.mark.parametrize("program", [["show.py"], ["--", "show.py"], ["-m", "show"]])
def test_the_program_gets_its_arguments_as_they_were_typed(omep, tmp_path, program):
    (tmp_path / "show.py").write_text("import sys; print(sys.argv[1:])")
    words = ["--help", "-m", "a b", "--", "--placement", "$HOME"]
    outcome = omep("run", *program, *words)
    assert (outcome.status, outcome.out) == (0, f"{words}\n")
    assert "no CPU session" in outcome.err


@pytest.mark.parametrize("words", [[], ["missing.py"], ["--placement", "al", "app.py"], ["-m"]])
def test_a_bad_command_line_is_one_line(omep, tmp_path, words):
    (tmp_path / "app.py").touch()
    outcome = omep("run", *words)
    assert (outcome.status, len(outcome.err.splitlines())) == (2, 1)


@pytest.mark.linux
def test_a_signal_reaches_the_program_and_shows_in_the_exit_code(tmp_path):
    (tmp_path / "wait.py").write_text("import time; print(flush=True); time.sleep(300)")
    argv = [sys.executable, "-m", "omep", "run", tmp_path / "wait.py"]
    with subprocess.Popen(argv, env=environment(), stdout=subprocess.PIPE) as command:
        command.stdout.readline()
        command.terminate()
        assert command.wait(120) == 128 + signal.SIGTERM
