"""Turn the preload hook on in this Python environment.

`import onnxruntime` alone then makes the name "OnnxMlirProvider" work.
"""

from __future__ import annotations

import argparse

HELP = "make `import onnxruntime` alone enough, in this environment"
EXAMPLE = "omep enable"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    from omep.session.preload import hook_file

    print(f"The hook is on, by {hook_file.set_enabled(True)}. `omep disable` turns it off.")
    return 0
