"""A machine that has stock ONNX Runtime, and no omep, compiler, home, cache or temporary folder."""

import importlib.metadata
import subprocess
import venv


def bare_python(folder, *distributions):
    venv.create(folder, symlinks=True)
    borrow(folder, *distributions)
    return folder / "bin" / "python"


def borrow(folder, *distributions):
    """A double of `pip install`, which links to the packages that are installed here."""
    packages = next(folder.glob("lib/python*/site-packages"))
    for found in map(importlib.metadata.distribution, distributions):
        for name in {path.parts[0] for path in found.files} - {"..", "__pycache__"}:
            (packages / name).symlink_to(found.locate_file(name))


def bare_environment(**variables):
    nowhere = dict.fromkeys(("HOME", "TMPDIR", "PATH"), "/dev/null/nowhere")
    return {**nowhere, "ORT_DISABLE_TELEMETRY": "1", **{k: str(v) for k, v in variables.items()}}


def run_bare(*argv, status=0, cwd=None, **variables):
    done = subprocess.run(
        argv,
        env=bare_environment(**variables),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done
