"""Times opening a model on ORT, and its compiled forms on omep, each in new processes.

python -m benchmarks.opening model.onnx
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROUNDS = 5
#: Prints the time of a process's first session, omep's import included, and of its second.
OPEN_TWICE = """
import sys, time, onnxruntime
settings = onnxruntime.SessionOptions()
settings.intra_op_num_threads = 1
for _ in range(2):
    started = time.perf_counter()
    if sys.argv[2] == "ORT":
        session = onnxruntime.InferenceSession(sys.argv[1], settings)
    else:
        import omep
        providers = [("OnnxMlirProvider", {"trust_compiled_model": 1})]
        session = omep.InferenceSession(sys.argv[1], settings, providers)
    print(time.perf_counter() - started)
    del session
"""


def python(*words):
    return subprocess.run([sys.executable, *words], check=True, stdout=subprocess.PIPE).stdout


def main():
    (model,) = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        forms = {"ORT": model}
        for flag in ("--external-data", "--no-external-data"):
            forms[flag] = Path(folder, f"model{flag}.onnx")
            python("-m", "omep", "compile", model, "-o", forms[flag], flag)
        times = {label: [] for label in forms}
        for _ in range(ROUNDS):
            for label, path in forms.items():
                times[label].append(map(float, python("-c", OPEN_TWICE, path, label).split()))
    for label, rounds in times.items():
        first, second = map(statistics.median, zip(*rounds, strict=True))
        print(f"{label}: first session {first:.3f} s, second {second:.3f} s")


if __name__ == "__main__":
    main()
