"""Turn the preload hook off in this Python environment. OMEP_ENABLE=1 still turns it on."""

from __future__ import annotations

import argparse

HELP = "undo `omep enable`"
EXAMPLE = "omep disable"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    from omep.session.preload import hook_file

    hook_file.set_enabled(False)
    print("The hook is off.")
    return 0
