"""The shim's own declarations against ONNX Runtime's headers, which its wheel lacks."""

import os
import re
from pathlib import Path

import pytest

from omep.native.toolchain import compile_object
from omep.provider import library

DECLARATIONS = Path(library.__file__).with_name("shim") / "ort_api.h"
TABLES = {"": "OrtApi", "_EP": "OrtEpApi", "_EDITOR": "OrtModelEditorApi"}
STRUCTS = {
    "ort_ep": "OrtEp",
    "ort_ep_factory": "OrtEpFactory",
    "ort_node_compute_info": "OrtNodeComputeInfo",
}
CONSTANTS = {
    "ORT_DEVICE_CPU": "OrtHardwareDeviceType_CPU",
    "ORT_TYPE_TENSOR": "ONNX_TYPE_TENSOR",
    "ORT_LOG_INFO": "ORT_LOGGING_LEVEL_INFO",
    "ORT_LOG_WARNING": "ORT_LOGGING_LEVEL_WARNING",
    "ORT_FAIL": "ORT_FAIL",
    "ORT_INVALID_ARGUMENT": "ORT_INVALID_ARGUMENT",
    **{f"ORT_{k}": f"ORT_OP_ATTR_{k}" for k in ("INT", "FLOATS", "STRING", "STRINGS", "TENSOR")},
}


def test_positions_match_the_headers(tmp_path):
    folder = os.environ.get("OMEP_ORT_HEADERS")
    if not folder:
        pytest.skip("set OMEP_ORT_HEADERS to a folder with the C headers of ONNX Runtime")
    (header,) = Path(folder).rglob("onnxruntime_c_api.h")
    ours = DECLARATIONS.read_text()
    checks = [f"our_{mine} == (int){theirs}" for mine, theirs in CONSTANTS.items()]
    for suffix, table in TABLES.items():
        block = ours.split(f"#define ORT{suffix}_FUNCTIONS(F)")[1].split("\n\n")[0]
        for position, name in re.findall(r"F\((\d+), [^,]+, (\w+),", block):
            checks.append(f"offsetof({table}, {name}) == {position} * sizeof(void *)")
    for mine, theirs in STRUCTS.items():
        body = ours.split(f"struct {mine} {{")[1].split("};")[0]
        for name in re.findall(r"\*([A-Z]\w+)", body):
            checks.append(f"offsetof({mine}, {name}) == offsetof({theirs}, {name})")
    assert len(checks) > 90
    for name in CONSTANTS:
        ours = re.sub(rf"\b{name}\b", f"our_{name}", ours)
    lines = [f'#include "{header}"', ours, *(f'_Static_assert({c}, "{c}");' for c in checks)]
    (tmp_path / "check.c").write_text("\n".join(lines))
    compile_object(tmp_path / "check.c", tmp_path / "check.o", [], 120, libc=True)
