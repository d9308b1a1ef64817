import pickle
import subprocess
from pathlib import Path

import pytest

from omep.cli.main import main
from omep.provider import plugin
from omep.session import enablement
from tests.provider import models
from tests.provider.standalone.stock import bare_environment, bare_python


@pytest.fixture(scope="session")
def command():
    def run(*words):
        plugin.register()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(enablement, "_own_sessions_spared", False)
            assert main([str(word) for word in words]) == 0

    return run


@pytest.fixture(scope="session")
def compile_ahead(command):
    def run(model, output, *flags):
        command("compile", model, "-o", output, "--placement=all", "--compiler=embedded", *flags)
        return output

    return run


@pytest.fixture(scope="session")
def library(command, tmp_path_factory):
    command("library", "-o", path := tmp_path_factory.mktemp("library") / "libomep.so")
    return path


@pytest.fixture(scope="session")
def classifier(compile_ahead, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    return compile_ahead(models.save(folder), folder / "compiled.onnx")


@pytest.fixture(scope="session")
def stock_python(tmp_path_factory):
    return bare_python(tmp_path_factory.mktemp("stock"), "onnxruntime", "numpy")


@pytest.fixture(scope="session")
def stock(stock_python, library):
    """Calls a function of worker.py, in one process that has the library and no omep."""
    argv = [stock_python, Path(__file__).with_name("worker.py"), library]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(argv, env=bare_environment(), **pipes) as process:

        def call(name, *arguments, **keywords):
            pickle.dump((name, arguments, keywords), process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)

        yield call
