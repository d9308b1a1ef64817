"""The forms in which people ship a float model, made with ONNX Runtime's own tools."""

import logging

import onnx
from onnxruntime.quantization import QuantType, quantize_dynamic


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
