"""Does the work of omep.pth, then runs the ``sitecustomize`` that this one hides."""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

_FOLDER = Path(__file__).parent


def _install_hook() -> None:
    if os.environ.get("OMEP_ENABLE", "0").lower() in ("", "0", "false", "no", "off"):
        return
    if importlib.util.find_spec("omep") is None:
        sys.path.append(str(_FOLDER.parents[3]))
    with contextlib.suppress(ImportError):
        from omep.session.preload.hook import install

        install()


def _run_hidden_module() -> None:
    others = [folder for folder in sys.path if Path(folder) != _FOLDER]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _install_hook()
    _run_hidden_module()
