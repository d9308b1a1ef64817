"""Says what to install, before an import fails in a way that does not. Importing it checks."""

from __future__ import annotations

import importlib.metadata
import re

#: As in the ``torch`` extra of pyproject.toml.
OLDEST = {"torch": (2, 13), "onnxscript": (0, 7)}


def check_requirements() -> None:
    for name, oldest in OLDEST.items():
        try:
            version = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            found = "it is not installed"
        else:
            if tuple(map(int, re.findall(r"\d+", version)[:2])) >= oldest:
                continue
            found = f"{version} is installed"
        wanted = ".".join(map(str, oldest))
        raise ImportError(
            f"omep's torch backend needs {name} {wanted} or newer, but {found}: "
            f"run pip install '{name}>={wanted}'."
        )


check_requirements()
