"""A folder for onnxruntime-genai, with a tiny decoder of the tests' own."""

import json

import numpy as np
import onnx

from tests import support
from tests.support import node, random, tensor

WORDS, WIDTH, HEADS, SHARED_HEADS, HEAD = 50, 64, 4, 2, 16


def decoder():
    attention = "q k v past.0.key past.0.value lengths total"
    nodes = [
        node("ReduceSum", "attention_mask one", "sums", keepdims=0),
        node("Sub", "sums one", "last"),
        node("Cast", "last", "lengths", to=onnx.TensorProto.INT32),
        node("Shape", "attention_mask", "shape"),
        node("Gather", "shape first", "columns"),
        node("Cast", "columns", "total", to=onnx.TensorProto.INT32),
        node("Gather", "table input_ids", "x"),
        *(node("MatMul", f"x w{name}", name) for name in "qkv"),
        node(
            "GroupQueryAttention",
            attention,
            "mixed present.0.key present.0.value",
            domain="com.microsoft",
            num_heads=HEADS,
            kv_num_heads=SHARED_HEADS,
        ),
        node("Add", "mixed x", "hidden"),
        node("MatMul", "hidden head", "logits"),
    ]
    widths = {"wq": WIDTH, "wk": SHARED_HEADS * HEAD, "wv": SHARED_HEADS * HEAD, "head": WORDS}
    constants = {n: random(WIDTH, w, seed=i) / 6 for i, (n, w) in enumerate(widths.items())}
    constants |= {"table": random(WORDS, WIDTH), "one": support.int64(1), "first": np.int64(1)}

    def caches(when):
        return [
            tensor(f"{when}.0.{k}", ["batch", SHARED_HEADS, when, HEAD]) for k in ("key", "value")
        ]

    inputs = [
        tensor("input_ids", ["batch", "new"], np.int64),
        tensor("attention_mask", ["batch", "total"], np.int64),
    ]
    outputs = [tensor("logits", ["batch", "new", WORDS]), *caches("present")]
    return support.model(nodes, inputs + caches("past"), outputs, constants)


def write_folder(folder):
    onnx.save(decoder(), folder / "model.onnx", save_as_external_data=True, location="data")
    shape = {"head_size": HEAD, "hidden_size": WIDTH, "num_hidden_layers": 1}
    shape |= {"num_attention_heads": HEADS, "num_key_value_heads": SHARED_HEADS}
    names = {
        "inputs": {"past_key_names": "past.%d.key", "past_value_names": "past.%d.value"},
        "outputs": {
            "present_key_names": "present.%d.key",
            "present_value_names": "present.%d.value",
        },
    }
    model = {"type": "llama", "context_length": 64, "vocab_size": WORDS}
    model |= {"bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 0}
    model["decoder"] = {"filename": "model.onnx", **shape, **names}
    search = {"max_length": 32, "min_length": 32, "past_present_share_buffer": True}
    (folder / "genai_config.json").write_text(json.dumps({"model": model, "search": search}))
    return folder
