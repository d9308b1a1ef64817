"""Puts omep.pth beside the package. OMEP_PRELOAD=1 builds it with the hook turned on."""

import os
import runpy
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

HOOK_FILE = runpy.run_path(str(Path(__file__).parent / "omep/session/preload/hook_file.py"))


class BuildWithHook(build_py):
    def run(self):
        super().run()
        # An editable wheel takes nothing from the build folder, only from its own root.
        editable_root = self.get_finalized_command("install").install_lib
        folder = Path(editable_root if self.editable_mode else self.build_lib)
        folder.mkdir(parents=True, exist_ok=True)
        enabled = os.environ.get("OMEP_PRELOAD", "").lower() in ("1", "true", "yes", "on")
        (folder / HOOK_FILE["NAME"]).write_text(HOOK_FILE["contents"](enabled))


setup(cmdclass={"build_py": BuildWithHook})
