"""A decoder layer with a KV cache, as exporters write it."""

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from tests.support import assert_matches_ort, int64, model, node, random

HEADS, GROUPS, SIZE = 6, 2, 16


def grouped_query_layer():
    nodes = [
        # The batch size is taken from the cache, though only its name ties it to the tokens'.
        node("Shape", "past_k", "batch", end=1),
        node("Shape", "x", "length", start=1, end=2),
        node("Concat", "batch all_heads open size", "merged", axis=0),
        node("Concat", "batch length open", "flat", axis=0),
    ]
    for name in "qkv":
        nodes += [
            node("Concat", f"batch length shape_{name}", f"heads_{name}", axis=0),
            node("MatMul", f"x w{name}", f"{name}0"),
            node("Reshape", f"{name}0 by_rows_{name}", f"{name}1"),
            node("Reshape", f"{name}1 heads_{name}", f"{name}2", allowzero=1),
            node("Transpose", f"{name}2", f"{name}3", perm=[0, 2, 1, 3]),
        ]
    for name in "kv":
        nodes += [
            node("Concat", f"past_{name} {name}3", f"present_{name}", axis=2),
            node("Unsqueeze", f"present_{name} two", f"{name}4"),
            node("Expand", f"{name}4 repeats", f"{name}5"),
            node("Reshape", f"{name}5 merged", f"{name}6", allowzero=1),
        ]
    nodes += [
        node("Transpose", "k6", "k7", perm=[0, 1, 3, 2]),
        node("MatMul", "q3 k7", "scores"),
        node("Softmax", "scores", "weights"),
        node("MatMul", "weights v6", "mixed"),
        node("Transpose", "mixed", "by_token", perm=[0, 2, 1, 3]),
        node("Reshape", "by_token flat", "joined", allowzero=1),
        node("MatMul", "joined wo", "attended"),
        node("Add", "attended x", "y"),
    ]
    constants = {"open": int64(-1), "size": int64(SIZE), "all_heads": int64(HEADS)}
    constants |= {"two": int64(2), "repeats": int64(1, 1, HEADS // GROUPS, 1, 1)}
    constants |= {"wo": random(HEADS * SIZE, 24) / 8}
    for seed, (name, heads) in enumerate(zip("qkv", (HEADS, GROUPS, GROUPS), strict=True)):
        constants[f"w{name}"] = random(24, heads * SIZE, seed=seed) / 8
        constants[f"by_rows_{name}"] = int64(-1, heads * SIZE)
        constants[f"shape_{name}"] = int64(heads, SIZE)
    cache = ["batch", GROUPS, "past", SIZE]
    inputs = {"x": ["batch", "length", 24], "past_k": cache, "past_v": cache}
    return model(nodes, inputs, "y present_k present_v", constants)


def feed(batch, length, past):
    cache = {f"past_{n}": random(batch, GROUPS, past, SIZE, seed=i) for i, n in enumerate("kv")}
    return {"x": random(batch, length, 24), **cache}


def test_one_library_serves_the_prompt_and_each_token(tmp_path):
    feeds = [feed(2, 19, 0), feed(2, 1, 19), feed(1, 1, 700), feed(3, 5, 80)]
    session = assert_matches_ort(grouped_query_layer(), feeds, dump_dir=tmp_path)
    (path,) = tmp_path.glob("*/region.c")
    run = path.read_text().partition("DRIVER_PART(run_0)")[2]
    assert run.count("omep_attention(") == 1
    # Each half of the cache is two copies. Repeating and merging heads cost none.
    assert run.count("omep_run_loop(") == 4

    with pytest.raises(Fail):
        session.run(None, feed(2, 1, 3) | {"x": np.zeros((3, 1, 24), np.float32)})


def test_a_causal_padding_mask_shared_by_layers_is_never_stored(tmp_path):
    length = 150
    nodes = [
        node("Unsqueeze", "places last", "queries"),
        node("LessOrEqual", "places queries", "is_earlier"),
        node("Cast", "padding", "is_token", to=9),
        node("And", "is_earlier is_token", "is_seen"),
        node("Where", "is_seen zero lowest", "mask"),
    ]
    for layer in range(2):
        nodes += [
            node("Transpose", f"x{layer}", f"k{layer}", perm=[0, 2, 1]),
            node("MatMul", f"x{layer} k{layer}", f"scores{layer}"),
            node("Add", f"scores{layer} mask", f"masked{layer}"),
            node("Softmax", f"masked{layer}", f"weights{layer}"),
            node("MatMul", f"weights{layer} x{layer}", f"x{layer + 1}"),
        ]
    given = {"x0": random(2, length, SIZE) / 2, "places": np.arange(length)}
    given["padding"] = (np.arange(length) < int64(100, length)[:, None, None]).astype(np.int64)
    constants = {"last": int64(1), "zero": np.float32(0), "lowest": np.finfo(np.float32).min}
    assert_matches_ort(model(nodes, given, "x2", constants), given, dump_dir=tmp_path)
    (path,) = tmp_path.glob("*/region.c")
    buffers = [line for line in path.read_text().splitlines() if "omep_scratch" in line]
    assert buffers
    assert not [line for line in buffers if f"{length}, {length}" in line]
