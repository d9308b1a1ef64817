"""A double of the onnx-mlir program. It compiles nothing: every library is library_double.c.

It logs its arguments to $DOUBLE_LOG. $DOUBLE_FAULT, such as "crash Erf", makes it fail on any
model that holds the operator.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

BANNER = "onnx-mlir version 0.0-double\nLLVM version 0\nHost CPU: doublecpu"


def misbehave(fault, op_type):
    if fault == "reject":
        print("[1/6] Mon Jan  1 00:00:00 2001 (0s) Importing ONNX Model")
        sys.exit(f"error: 'onnx.{op_type}' op is refused by the double")
    if fault == "crash":
        print("Assertion of the double failed", flush=True)
        os.kill(os.getpid(), signal.SIGSEGV)
    if fault == "hang":
        child = subprocess.Popen(["sleep", "60"])
        Path(os.environ["DOUBLE_LOG"]).with_suffix(".pid").write_text(str(child.pid))
        time.sleep(60)
    sys.exit(0)


def main(arguments):
    with Path(os.environ["DOUBLE_LOG"]).open("a") as log:
        print(json.dumps(arguments), file=log)
    if arguments == ["--version"]:
        return print(BANNER)
    if "--no-such-flag" in arguments:
        sys.exit("onnx-mlir: Unknown command line argument '--no-such-flag'.")
    fault, _, op_type = os.environ.get("DOUBLE_FAULT", "").partition(" ")
    if fault and op_type.encode() in Path(arguments[-1]).read_bytes():
        misbehave(fault, op_type)

    tag = next(flag for flag in arguments if flag.startswith("--tag=")).removeprefix("--tag=")
    from omep.native.toolchain import link_library

    output = Path(arguments[arguments.index("-o") + 1] + ".so")
    entry = f"--defsym=run_main_graph_{tag}=double_entry"
    link_library([Path(os.environ["DOUBLE_OBJECT"])], output, 60, flags=[entry])


if __name__ == "__main__":
    main(sys.argv[1:])
