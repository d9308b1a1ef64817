"""The reader under the address and undefined-behaviour sanitizers, on damaged input.

For a long run, `python -m tests.provider.epcontext.test_fuzzing FOLDER SECONDS` has clang's
libFuzzer start from the same seeds.
"""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import omep
from omep.native.platform.targets import SYSTEM
from omep.provider.epcontext.bundle import Bundle, weight_checksum

ARCHIVE, INDEX, COMPATIBILITY, FILE_NAME = range(4)
CAUSES = (
    *("not a ZIP archive", "has no directory", "has no file", "is compressed", "has no header"),
    *("is cut short", "bad CRC-32", "is not JSON", "upgrade omep", "which format", "no valid"),
    *("no code for the region", "no code for this CPU", "unknown element type", "a node had"),
    *("when it was compiled", "was a constant", "is not the one", "that its node lacks"),
    *("is missing", "not the name of a file", "cannot read", "needs a newer omep"),
)


def seeds():
    manifest = {
        "compiler": "double",
        "library": "r.so",
        "weights": [1, 0],
        "details": {"é😀": -1e9},
    }
    variant = {"system": SYSTEM, "manifest": manifest, "files": {"r.so": "code", "c.so": "code"}}
    entry = {
        "inputs": [7],
        "outputs": [1],
        "weights": [[1, [25, 3]], [2, [5]]],
        "checksums": [weight_checksum(np.zeros(size, np.uint8)) for size in (300, 5)],
        "nodes": [["a\n", "Add"]],
        "variants": [{"cpu": "aarch64+neon"}, {"cpu": "x86_64+avx2", **variant}],
    }
    bundle = Bundle(1, {"region0": entry}, {"code": b"ELF"})
    with mock.patch.object(zipfile, "ZIP64_LIMIT", 1):
        wide = bundle.to_bytes()
    texts = [
        (ARCHIVE, bundle.to_bytes()),
        (ARCHIVE, wide),
        (INDEX, json.dumps({"format": 1, "regions": bundle.regions}).encode()),
        (COMPATIBILITY, b"format=1;abi=2;code=linux-x86_64+avx+avx2,macos-aarch64+neon"),
        (FILE_NAME, b"model.omep"),
    ]
    return [bytes([kind]) + text for kind, text in texts]


def prepare(folder, compiler, *flags):
    package = Path(omep.__file__).parent
    (folder / "seeds").mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(seeds()):
        (folder / "seeds" / str(index)).write_bytes(seed)
    argv = [compiler, "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", *flags]
    argv += [f"-I{package / 'native'}", f"-I{package / 'provider' / 'shim'}"]
    subprocess.run(
        [*argv, Path(__file__).with_name("fuzz_reader.c"), "-o", folder / "fuzz"], check=True
    )
    return folder / "fuzz"


@pytest.mark.skipif(not shutil.which("gcc") or SYSTEM != "linux", reason="needs Linux and gcc")
@pytest.mark.linux
def test_damage_is_an_error_and_never_a_crash(tmp_path):
    argv = [prepare(tmp_path, "gcc", "-Og"), "6000", *sorted((tmp_path / "seeds").iterdir())]
    done = subprocess.run(argv, capture_output=True, text=True, errors="replace")
    assert (done.returncode, done.stderr) == (0, "")
    outcomes = done.stdout.split("\0")
    assert outcomes[0].startswith(f"{ARCHIVE} opened")
    # An archive that still opens gives just what it gave before.
    assert {text for text in outcomes if text.startswith(f"{ARCHIVE} opened")} == {outcomes[0]}
    assert [cause for cause in CAUSES if cause not in done.stdout] == []


if __name__ == "__main__":
    work = Path(sys.argv[1]).absolute()
    program = prepare(work, "clang", "-O1", "-fsanitize=fuzzer", "-DLIBFUZZER")
    limits = f"-max_total_time={sys.argv[2]}", "-timeout=5"
    sys.exit(subprocess.run([program, *limits, "seeds"], cwd=work).returncode)
