import importlib.metadata
import tomllib
from pathlib import Path

import pytest

from omep.torch._requirements import OLDEST, check_requirements


@pytest.mark.parametrize(
    ("installed", "words"),
    [
        ({"torch": "2.14.1"}, "onnxscript 0.7 or newer, but it is not installed: run pip install"),
        ({"torch": "2.9.1+cpu"}, "torch 2.13 or newer, but 2.9.1\\+cpu is installed: run pip"),
        ({"torch": "3.0.0a0", "onnxscript": "0.6.9"}, "pip install 'onnxscript>=0.7'"),
    ],
)
def test_what_is_missing_or_old_is_named(installed, words, monkeypatch):
    def version_double(name):
        if name not in installed:
            raise importlib.metadata.PackageNotFoundError(name)
        return installed[name]

    monkeypatch.setattr(importlib.metadata, "version", version_double)
    with pytest.raises(ImportError, match=words):
        check_requirements()


def test_the_versions_are_the_extras():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    wanted = [f"{name}>={major}.{minor}" for name, (major, minor) in OLDEST.items()]
    assert project["project"]["optional-dependencies"]["torch"] == wanted
