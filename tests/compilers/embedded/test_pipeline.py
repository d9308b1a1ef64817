"""A deep model is one region, and its layers share their code."""

import numpy as np

from omep.compilers.embedded.pipeline import generate, survey
from omep.compilers.embedded.target import Target
from omep.graph.links import Links
from omep.graph.model import DType
from omep.graph.onnx_io import from_model
from omep.native.cpu import named_cpu
from omep.options import Options
from omep.partition.placement import partition
from tests.compilers.embedded.expressions import Model, dynamic, fed, number, op
from tests.support import int64, integers, random

TARGET = Target.for_cpu(named_cpu("avx2"), {})
MICROSOFT = {"domain": "com.microsoft"}


def language_model(layers):
    """As onnxruntime-genai's builder writes it, from the ids and the mask to the logits."""

    def dense(x, outputs):
        blocks = {"K": 64, "N": outputs, "bits": 4, "block_size": 32, "accuracy_level": 4}
        weights = integers(np.uint8, outputs, 2, 16), random(outputs, 2)
        return op("MatMulNBits", x, *weights, **blocks, **MICROSOFT)

    ids, mask = (dynamic(np.ones((1, 3), np.int64)) for _ in range(2))
    last = op("Sub", op("ReduceSum", mask, int64(1)), int64(1))
    total = op("Gather", op("Shape", mask), number(1, np.int64))
    lengths = [op("Cast", length, to=int(DType.INT32)) for length in (last, total)]
    x = residual = op("Gather", random(50, 64), ids)
    tables, presents = (random(32, 8), random(32, 8)), []
    heads = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, **MICROSOFT}
    for _ in range(layers):
        past = [fed((1, 2, 0, 16), (2, 2, 3, 16)) for _ in range(2)]
        inputs = dense(x, 128), None, None, *past, *lengths, *tables
        mixed, *present = op("GroupQueryAttention", *inputs, outputs=3, **heads)
        presents += present
        residual = op("Add", residual, dense(mixed, 64))
        x = op("SimplifiedLayerNormalization", residual, random(64))
    return from_model(Model([dense(x, 50), *presents], 22).proto)


def test_a_language_model_is_one_region():
    graph = language_model(3)
    placed = partition(Links(graph), survey(graph, TARGET), Options())
    assert placed.regions == [tuple(range(len(graph.nodes)))]


def test_more_layers_add_only_calls():
    few, more, most = (generate(language_model(layers), TARGET) for layers in (2, 4, 6))
    assert few.kernels.keys() == most.kernels.keys()
    assert few.text.count("LOOP void") == most.text.count("LOOP void") > 0
    first, second, third = (source.text.count(";") for source in (few, more, most))
    assert third - second <= 1.05 * (second - first)
