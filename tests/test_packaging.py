"""omep as it is installed: outside the checkout, and with no C compiler on the PATH."""

import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from tests import support
from tests.provider.processes import ROOT
from tests.support import node

PIP = ("-m", "pip", "--quiet", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")
LISTED = "import onnxruntime; print('OnnxMlirProvider' in onnxruntime.get_available_providers())"
OMEP_MODULES = "import onnxruntime, sys; print([name for name in sys.modules if 'omep' in name])"
STOCK_PROGRAM = """
import multiprocessing, sys
import numpy, onnxruntime

def work(_):
    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    providers = [("OnnxMlirProvider", {"placement": "all"})]
    session = onnxruntime.InferenceSession("model.onnx", settings, providers, enable_fallback=0)
    return session.run(None, {"x": numpy.float32([-1, 2])})[0].tolist()

if __name__ == "__main__":
    if sys.argv[1:] == ["enable"]:
        import omep
        omep.enable()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(work(0), *pool.map(work, [0]))
"""
BOTH_ANSWERS = "[0.0, 2.0] [0.0, 2.0]"


class Environment:
    """A virtual environment that borrows this one's packages, but none of its .pth files."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder = folder
        self.packages = next(folder.glob("lib/python*/site-packages"))
        borrowed = [
            path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")
        ]
        (self.packages / "borrowed.pth").write_text("\n".join(borrowed or site.getsitepackages()))
        (folder / "bin" / "git").symlink_to(shutil.which("git"))
        (folder / "program.py").write_text(STOCK_PROGRAM)
        model = support.model([node("Relu", "x", "y")], {"x": [2]}, "y")
        (folder / "model.onnx").write_bytes(model.SerializeToString())

    def run(self, *argv, program="python", **variables):
        inherited = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        done = subprocess.run(
            [self.folder / "bin" / program, *argv],
            env={**inherited, "PATH": str(self.folder / "bin"), **variables},
            cwd=self.folder,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert "pip" in argv or not done.stderr
        return done.stdout.strip()

    def install(self, *what, **variables):
        self.run(
            *PIP, "install", "--ignore-installed", "--no-compile", *OFFLINE, *what, **variables
        )


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    shutil.copytree(ROOT / "omep", folder / "omep", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "an environment")


@pytest.mark.linux
def test_a_wheel_from_installing_to_uninstalling(source, environment):
    environment.run(*PIP, "wheel", *OFFLINE, source)
    (wheel,) = environment.folder.glob("omep-*-py3-none-any.whl")
    shipped = set(zipfile.ZipFile(wheel).namelist())
    assert {str(p.relative_to(source)) for p in source.glob("omep/**/*") if p.is_file()} <= shipped
    environment.install(wheel)
    shutil.rmtree(source)

    assert environment.run("-c", OMEP_MODULES) == "[]"
    assert environment.run("program.py", "enable") == BOTH_ANSWERS
    assert environment.run("-c", LISTED, OMEP_ENABLE="1") == "True"

    environment.run("enable", program="omep")
    assert environment.run("program.py") == BOTH_ANSWERS
    assert environment.run("-c", OMEP_MODULES, OMEP_ENABLE="0") == "[]"
    environment.run("disable", program="omep")
    assert environment.run("-c", OMEP_MODULES) == "[]"

    environment.run("enable", program="omep")
    environment.run(*PIP, "uninstall", "--yes", "omep")
    assert [path.name for path in environment.packages.iterdir()] == ["borrowed.pth"]


@pytest.mark.linux
def test_a_git_url_built_with_the_hook_on(source, environment):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--message", "Add omep"]):
        subprocess.run(["git", *command], cwd=source, check=True, capture_output=True)
    environment.install(f"git+{source.as_uri()}", OMEP_PRELOAD="1")
    shutil.rmtree(source)
    assert environment.run("program.py") == BOTH_ANSWERS


@pytest.mark.linux
def test_an_editable_install_has_the_hook_and_outlives_its_source(source, environment):
    environment.install("--editable", source)
    assert environment.run("-c", LISTED, OMEP_ENABLE="1") == "True"
    shutil.rmtree(source)
    assert environment.run("-c", LISTED, OMEP_ENABLE="1") == "False"


@pytest.mark.linux
def test_workers_get_the_hook_where_no_pth_file_is_read(source, environment):
    (source / "sitecustomize.py").write_text("import os; os.environ['SEEN'] = str(os.getpid())")
    assert environment.run("program.py", "enable", PYTHONPATH=str(source)) == BOTH_ANSWERS
    child = "import os; print(os.environ['SEEN'] == str(os.getpid()))"
    parent = "import omep, subprocess, sys; omep.enable(); subprocess.run(sys.argv[1:])"
    assert environment.run("-c", parent, "python", "-c", child, PYTHONPATH=str(source)) == "True"
