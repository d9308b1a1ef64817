"""A pytest plugin that builds the shim with gcc's address and undefined-behaviour sanitizers.

LD_PRELOAD="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)" \\
ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \\
python -m pytest -p tools.sanitized_shim tests/session tests/provider/test_pitfalls.py
"""

import os
import subprocess
from pathlib import Path

from omep import native
from omep.provider import library

_FLAGS = ("-g", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fPIC")


def _build(folder):
    source, output = library._SOURCES / "shim.c", folder / library.FILE_NAME
    include = f"-I{Path(native.__file__).parent}"
    subprocess.run(["gcc", *_FLAGS, "-shared", include, source, "-o", output], check=True)


def pytest_configure():
    # The compilers that tests start are not to run under the sanitizer.
    os.environ.pop("LD_PRELOAD", None)
    library._FLAGS = _FLAGS
    library.build_shim = _build
