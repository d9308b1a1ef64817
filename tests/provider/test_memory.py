"""The peak memory of a process whose model has external data, against ONNX Runtime's."""

import gc
from pathlib import Path

import numpy as np
import onnx
import pytest

from omep.cli.main import main
from tests import support
from tests.provider.processes import run_python
from tests.support import node

#: Prints its peak in megabytes, and the sum of the answer.
PROGRAM = """
import re, sys, numpy, onnxruntime
providers = ["CPUExecutionProvider"]
if sys.argv[2] == "omep":
    import omep
    omep.enable()
    providers = [("OnnxMlirProvider", {"placement": "all", "trust_compiled_model": 1})]
session = onnxruntime.InferenceSession(sys.argv[1], providers=providers)
assert sys.argv[2] != "omep" or not omep.report_of(session).left_on_ort
(y,) = session.run(None, {"ids": numpy.array([0, -1])})
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024, y.sum())
"""
WIDTH = 2048


def save(folder, rows, layers, offset=0):
    """A look-up, then dense layers of 16 MB each. The file is sparse, and quick to write."""
    nodes = [node("Gather", "table ids", "h0")]
    nodes += [node("MatMul", f"h{i} w{i}", f"h{i + 1}") for i in range(layers)]
    model = support.model(nodes, [support.tensor("ids", ["n"], np.int64)], f"h{layers}")
    shapes = {"table": (rows, WIDTH), **{f"w{i}": (WIDTH, WIDTH) for i in range(layers)}}
    with (folder / "weights").open("wb") as file:
        for number, (name, shape) in enumerate(shapes.items()):
            size = shape[0] * WIDTH * 4
            weight = model.graph.initializer.add(name=name, data_type=1, dims=shape)
            weight.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": "weights", "offset": offset, "length": size}.items():
                weight.external_data.add(key=key, value=str(value))
            file.seek((offset := offset + size) - WIDTH * 4)
            # Each differs from the others, or ONNX Runtime would keep just one.
            file.write(np.float32([1 + number, *[1] * (WIDTH - 1)]).tobytes())
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def measure(path, runner):
    peak, answer = run_python(PROGRAM, path, runner)[0].split()
    return float(peak), float(answer)


@pytest.mark.parametrize(("rows", "layers"), [(32768, 0), (8, 16)], ids=["gathered", "dense"])
@pytest.mark.linux
def test_the_peak_is_close_to_ort_s_also_when_compiled_ahead(tmp_path, rows, layers):
    path, compiled = save(tmp_path, rows, layers), tmp_path / "compiled.onnx"
    assert main(["compile", str(path), "-o", str(compiled), "--placement", "all"]) == 0
    stock, wanted = measure(path, "ort")
    for model in (path, compiled):
        peak, answer = measure(model, "omep")
        assert answer == wanted != 0
        assert peak < 1.25 * stock + 100
    compiled.with_name("compiled.onnx.data").unlink()


@pytest.mark.parametrize("offset", [0, 3])
@pytest.mark.linux
def test_a_table_stays_mapped_at_any_offset_until_its_session_goes(tmp_path, offset):
    def is_mapped():
        gc.collect()
        return str(tmp_path / "weights") in Path("/proc/self/maps").read_text()

    session = support.compiled_session(save(tmp_path, 256, 0, offset))
    assert is_mapped()
    (rows,) = session.run(None, {"ids": support.int64(255, 3)})
    np.testing.assert_array_equal(rows, [[1] * WIDTH, [0] * WIDTH])
    del session
    assert not is_mapped()


@pytest.mark.linux
def test_a_file_whose_weights_are_all_packed_or_copied_is_let_go(tmp_path):
    session = support.compiled_session(save(tmp_path, 8, 1))
    (tmp_path / "weights").write_bytes(b"")
    assert session.run(None, {"ids": support.int64(7)})[0].tolist() == [[2, *[1] * (WIDTH - 1)]]
