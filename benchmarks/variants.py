"""The forms in which people ship a float model, made with ONNX Runtime's own tools."""

import logging

import numpy as np
import onnx
from onnxruntime.quantization import (
    CalibrationDataReader,
    QuantFormat,
    QuantType,
    quantize_dynamic,
    quantize_static,
)


def four_bit(source, path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.disable(logging.INFO)
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, accuracy_level=4)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def float16(source, path):
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(onnx.load(source))
    model.convert_float_to_float16(keep_io_types=True)
    model.save_model_to_file(path)


def fused(source, path):
    from onnxruntime.transformers.optimizer import optimize_model

    # Level 0 applies the tool's own fusions, and none that depend on this CPU.
    optimize_model(source, model_type="bert", opt_level=0).save_model_to_file(path)


def eight_bit(source, path):
    # ONNX's shape inference does not know the fused operators.
    extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(source, path, weight_type=QuantType.QInt8, extra_options=extra)


class _NoiseImages(CalibrationDataReader):
    """Like the benchmark's own input."""

    def __init__(self):
        self._images = iter(np.random.default_rng(1).standard_normal((4, 1, 3, 224, 224), "f4"))

    def get_next(self):
        image = next(self._images, None)
        return None if image is None else {"pixel_values": image}


def static_qdq(source, path):
    """The tool's default format and types: QDQ, with int8 for activations and weights."""
    quantize_static(source, path, _NoiseImages(), per_channel=True)


def static_uint8(source, path):
    form = {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8}
    quantize_static(source, path, _NoiseImages(), per_channel=True, **form)
