"""The preload hook: importing onnxruntime or its genai package makes the provider's name work.

Python runs ``install`` as it starts, so this module imports next to nothing.
"""

from __future__ import annotations

import os
import sys

from omep._forks import HoldForks
from omep.session.enablement import VARIABLE, takes_every_session

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


def enable() -> None:
    from omep.session.preload.hook_file import worker_environment

    os.environ.update(worker_environment("all" if takes_every_session() else "1"))
    activate()
    install()


def activate() -> None:
    import onnxruntime  # noqa: F401 (first, for the hook may call this function from within)

    with HoldForks():
        from omep.errors import CompilerNotFoundError
        from omep.options import Options
        from omep.provider import plugin
        from omep.session.opening import must_build_shim, warn_unavailable
        from omep.session.patch import patch_onnxruntime

        try:
            if error := patch_onnxruntime():
                raise error
            # Its first session will have the shim built in the background.
            in_background = os.environ.get("OMEP_STARTUP", "").strip().lower() == "background"
            if not (in_background and must_build_shim(Options())):
                plugin.register()
        except CompilerNotFoundError:
            return  # A compiled model needs none. Any other session will say that it is missing.
        except Exception as error:
            warn_unavailable(error)


def _activate_genai() -> None:
    with HoldForks():
        from omep.session.genai import patch_genai

        patch_genai(sys.modules["onnxruntime_genai"])


_ACTIVATIONS = {"onnxruntime": activate, "onnxruntime_genai": _activate_genai}


def install() -> None:
    """Activate omep in each package, now if it has been imported, and otherwise when it is."""
    for name in _ACTIVATIONS.keys() & sys.modules.keys():
        _activate_safely(name)
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


def _activate_safely(name: str) -> None:
    """The program may know nothing of omep, so nothing here may stop its import."""
    try:
        _ACTIVATIONS[name]()
    except Exception as error:
        print(
            f"omep: OnnxMlirProvider cannot load ({type(error).__name__}: {error}). "
            f"Reinstall omep, or turn its hook off with {VARIABLE}=0.",
            file=sys.stderr,
        )


class _Finder:
    """Finds those packages as the other finders would, and activates omep once one has loaded."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _ACTIVATIONS or self._searching:
            return None
        from importlib.util import find_spec

        self._searching = True
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_activate(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:
                _activate_safely(name)

        spec.loader.exec_module = execute_and_activate  # type: ignore[method-assign]
        return spec
