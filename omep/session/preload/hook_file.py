"""The .pth file that has Python install the hook as it starts.

The wheel owns the file, and ``omep enable`` only rewrites it, so uninstalling removes it either
way. setup.py runs this module alone, so its top level imports nothing of omep.
"""

from __future__ import annotations

import os
import site
import sysconfig
from pathlib import Path

NAME = "omep.pth"
_BOOTSTRAP = Path(__file__).with_name("bootstrap")
_INSTALL = (
    "try: from omep.session.preload.hook import install\nexcept ImportError: pass\nelse: install()"
)


def contents(enabled: bool) -> str:
    """``OMEP_ENABLE`` has the last word; ``enabled`` is what holds where it is not set."""
    is_off = f"{_setting(enabled)} in ('0', 'false', 'no', 'off')"
    return f"import os; {is_off} or exec({_INSTALL!r})\n"


def _setting(enabled: bool) -> str:
    """The part of the file that every release has written alike."""
    return f"(os.environ.get('OMEP_ENABLE') or '{int(enabled)}').lower()"


def installed_path() -> Path | None:
    """The file that this Python reads as it starts, nearest to omep's own folder first."""
    folders = [Path(folder) for folder in site.getsitepackages()]
    if site.ENABLE_USER_SITE:
        folders.insert(0, Path(site.getusersitepackages()))
    folders.sort(key=lambda folder: folder != Path(__file__).parents[3])
    return next((folder / NAME for folder in folders if (folder / NAME).is_file()), None)


def is_enabled() -> bool:
    path = installed_path()
    return path is not None and _setting(True) in path.read_text("utf-8")


def set_enabled(enabled: bool) -> Path:
    """Turn the hook on or off for every process of this Python environment."""
    from omep.errors import OmepError
    from omep.files import replacing

    path = installed_path() or Path(sysconfig.get_path("purelib"), NAME)
    if enabled == is_enabled():
        return path
    # Never written in place: some installers link the file to their own cache.
    try:
        with replacing(path) as partial:
            partial.write_text(contents(enabled), "utf-8")
            partial.chmod(0o644)
    except OSError as error:
        advice = f"set OMEP_ENABLE={int(enabled)} instead"
        raise OmepError(f"cannot write {path} ({error.strerror}): {advice}") from error
    return path


def worker_environment(mode: str) -> dict[str, str]:
    """The variables that turn the hook on in new Python processes."""
    variables = {"OMEP_ENABLE": mode}
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    if installed_path() is None and str(_BOOTSTRAP) not in paths:
        variables["PYTHONPATH"] = os.pathsep.join([str(_BOOTSTRAP), *paths])
    return variables
