import subprocess
import sys

import numpy as np
import onnx
import pytest

from omep.graph.fingerprint import fingerprint
from omep.graph.model import DType, TensorType
from omep.graph.onnx_io import from_model, to_model
from tests import support

KNOWN_TO_ONNX = set(onnx.TensorProto.DataType.values()) - {onnx.TensorProto.UNDEFINED}
NUMBERS = sorted(DType(number) for number in KNOWN_TO_ONNX & set(DType) - {DType.STRING})


def with_constant(dtype, shape):
    model = support.model([support.node("Identity", "w", "y")], {}, "y")
    data = bytes([1]) * -(-int(np.prod(shape)) * dtype.bits // 8)
    model.graph.initializer.add(name="w", data_type=dtype, dims=shape, raw_data=data)
    return model


def test_every_type_of_onnx_is_known():
    assert set(DType) >= KNOWN_TO_ONNX


@pytest.mark.parametrize("dtype", NUMBERS, ids=lambda dtype: dtype.label)
def test_a_constant_of_any_type_comes_back_as_it_was(dtype):
    model = with_constant(dtype, (3, 5))
    graph = from_model(model)
    assert graph.types["w"] == TensorType(dtype, (3, 5))
    assert DType.of(graph.constants["w"]) == dtype
    assert graph.constants["w"].shape == dtype.array_shape((3, 5))
    assert to_model(graph).graph.initializer == model.graph.initializer


def test_constants_of_the_same_bytes_differ_by_type_and_shape():
    models = [with_constant(dtype, shape) for dtype in NUMBERS for shape in ((20, 6), (6, 20))]
    assert len({fingerprint(from_model(model)).types for model in models}) == len(models)


def test_only_the_types_that_need_it_import_ml_dtypes():
    code = """import sys; from omep.graph.model import DType
DType.FLOAT16.numpy, DType.INT4.numpy; print('ml_dtypes' in sys.modules)
DType.BFLOAT16.numpy; print('ml_dtypes' in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [b"False", b"True"]
