"""Write the provider as a library that needs no Python, for models that were compiled ahead.

Any binding of ONNX Runtime registers it with RegisterExecutionProviderLibrary.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from omep.cli import arguments
from omep.native.platform.targets import PLATFORMS, Platform
from omep.options import PROVIDER_NAME

HELP = "write the provider as a library for C, C++, C#, Java and other bindings"
EXAMPLE = """omep library -o libomep.so
omep library -o omep.dll --target windows-x86_64"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE", help="the library to write"
    )
    names = ", ".join(["host (the default)", *(platform.name for platform in PLATFORMS)])
    parser.add_argument(
        "--target", default="host", metavar="OS-ARCH", help=f"where it is to run: {names}"
    )
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from omep.analysis.files import check_output
    from omep.provider.library import build_standalone

    platform = Platform.parse(args.target)
    check_output(args.output)
    # A process that has the old file loaded would die if it were overwritten in place.
    with tempfile.TemporaryDirectory(prefix=".omep-", dir=args.output.parent) as folder:
        build_standalone(Path(folder), platform).replace(args.output)
    if args.json:
        arguments.print_json({"files": [args.output], "target": platform.name})
    else:
        print(
            f"Wrote {args.output}, for {platform.name}. Register it by its absolute path, select "
            f"the device of {PROVIDER_NAME}, and give it trust_compiled_model=1."
        )
    return 0
