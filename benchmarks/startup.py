"""Start-up time and memory, each in a new process that has imported only onnxruntime."""

import json
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from benchmarks.engines import EngineSetup, open_engine
from benchmarks.models import ROWS, GenerationRow


def measure_startup(engine, row, path, setup):
    """For omep, the first start has an empty cache, and the others the one that it filled."""
    with tempfile.TemporaryDirectory() as cache:
        setup = replace(setup, options={**setup.options, "cache_dir": cache})
        cold = _in_new_process(engine, row, path, setup) if engine == "omep" else None
        warm = [_in_new_process(engine, row, path, setup) for _ in range(2)]
    best = min(warm, key=lambda result: result["start_seconds"])
    return best | ({"cold_seconds": cold["start_seconds"]} if cold else {})


def _in_new_process(engine, row, path, setup):
    arguments = [engine, row.name, str(path), json.dumps(asdict(setup))]
    command = [sys.executable, "-m", __name__, *arguments]
    root = Path(__file__).parent.parent
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=root).stdout
    return json.loads(output.splitlines()[-1])


def _megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _main(engine, row, path, setup):
    row, setup = ROWS[row], EngineSetup(**json.loads(setup))
    open_model, prepare = open_engine, lambda opened: partial(opened.run, row.feeds())
    if isinstance(row, GenerationRow):
        from benchmarks import generation

        open_model = generation.open_language_model
        prepare = partial(generation.work_of, row, folder=path)
    started = time.perf_counter()
    opened = open_model(engine, path, setup)
    seconds = time.perf_counter() - started
    run = prepare(opened)
    for _ in range(3):
        run()
    memory = {"memory_mb": _megabytes("VmRSS"), "peak_memory_mb": _megabytes("VmHWM")}
    print(json.dumps({"start_seconds": seconds, **memory}))


if __name__ == "__main__":
    _main(*sys.argv[1:])
