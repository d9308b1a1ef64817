import numpy as np
import pytest

from omep.analysis.inputs import InputRequest, choose_feeds
from omep.analysis.timing import Speedup, Timing, race
from omep.errors import InputError
from tests import support
from tests.support import node, tensor


def feeds_for(inputs, nodes=None, constants=None, **request):
    nodes = nodes or [node("Identity", [inputs[0].name], "y")]
    session = support.ort_session(support.model(nodes, inputs, ["y"], constants))
    return choose_feeds(session, InputRequest(**request))


def test_a_language_models_inputs_agree_with_each_other():
    feeds = feeds_for(
        [
            tensor("input_ids", ["batch_size", "sequence_length"], np.int64),
            tensor("position_ids", ["batch_size", "sequence_length"], np.int64),
            tensor("attention_mask", ["batch_size", "past_length + sequence_length"], np.int64),
            tensor("past.key", ["batch_size", 2, "past_length", 8]),
        ],
        sizes={"sequence_length": 3},
    )
    assert feeds["position_ids"].tolist() == [[16, 17, 18]]
    assert feeds["attention_mask"].tolist() == [[1] * 19]
    assert feeds["past.key"].shape == (1, 2, 16, 8)


@pytest.mark.parametrize(
    ("mask_length", "cache_shape"),
    [
        ("total_sequence_length", ["batch_size", 2, "past_sequence_length", 8]),
        ("past_sequence_length + 1", ["batch_size", 2, "past_sequence_length", 8]),
        ("sequence_length", [None, 2, None, 8]),
        (None, [2, None, 2, None, 8]),
    ],
)
def test_a_mask_covers_the_cache_however_its_length_is_named(mask_length, cache_shape):
    inputs = [
        tensor("attention_mask", ["batch_size", mask_length], np.int64),
        tensor("encoder_attention_mask", ["batch_size", "source_length"], np.int64),
        tensor("input_ids", ["batch_size", "sequence_length"], np.int64),
        tensor("past_key_values.0.encoder.key", ["batch_size", 2, "source_length", 8]),
        tensor("past_key_values.0.decoder.key", cache_shape),
    ]
    feeds = feeds_for(inputs, sizes={"sequence_length": 5, "source_length": 7})
    assert [array.shape[-4:] for array in feeds.values()] == [
        *((1, 21), (1, 7), (1, 5)),
        *((1, 2, 7, 8), (1, 2, 16, 8)),
    ]


@pytest.mark.parametrize(
    ("sizes", "past", "new"),
    [
        ({}, 16, 128),
        ({"sequence_length": 1, "past_sequence_length": 40}, 40, 1),
        ({"sequence_length": 1, "total_sequence_length": 40}, 39, 1),
        ({"total_sequence_length": 40}, 0, 40),
        ({"batch_size": 2}, 16, 1),
        ({"batch_size": 2, "sequence_length": 9}, 0, 9),
    ],
)
def test_group_query_attention_gets_lengths_that_agree(sizes, past, new):
    """As onnxruntime-genai's builder declares it, the cache does not say how wide a head is."""
    cache = ["batch_size", 1, "past_sequence_length", "kv_cache_dim"]
    inputs = [
        tensor("inputs_embeds", ["batch_size", "sequence_length", 4 * 24]),
        tensor("attention_mask", ["batch_size", "total_sequence_length"], np.int64),
        *(tensor(name, cache) for name in ("past.key", "past.value")),
        tensor("seqlens_k", ["batch_size"], np.int32),
        tensor("total_length", [], np.int32),
    ]
    names = ["inputs_embeds", "", "", "past.key", "past.value", "seqlens_k", "total_length"]
    heads = {"num_heads": 2, "kv_num_heads": 1, "domain": "com.microsoft"}
    feeds = feeds_for(inputs, [node("GroupQueryAttention", names, "y k v", **heads)], sizes=sizes)
    assert (feeds["past.key"].shape[2:], feeds["inputs_embeds"].shape[1]) == ((past, 24), new)
    assert feeds["attention_mask"].shape[1] == feeds["total_length"] == past + new
    assert set(feeds["seqlens_k"]) == {past + new - 1}


def test_an_image_has_three_channels():
    assert feeds_for([tensor("x", [None] * 4)])["x"].shape == (1, 3, 224, 224)


def test_a_streaming_model_gets_a_state_for_one_stream_and_a_chunk_that_is_long_enough():
    inputs = [tensor("audio", [None, 1, None]), tensor("state", [2, None, 8])]
    feeds = feeds_for(inputs, [node("Conv", "audio k", "y")], {"k": support.random(1, 1, 256)})
    assert (feeds["audio"].shape, feeds["state"].shape) == ((1, 1, 512), (2, 1, 8))


def test_a_partial_file_sets_the_other_inputs_sizes(tmp_path):
    np.savez(tmp_path / "some.npz", a=np.arange(5, dtype=">f4"))
    feeds = feeds_for([tensor("a", ["n"]), tensor("b", ["n", 2])], file=tmp_path / "some.npz")
    assert (feeds["a"].dtype, feeds["a"][4], feeds["b"].shape) == (np.float32, 4, (5, 2))


def test_indices_into_a_small_table_are_made_to_fit(tmp_path):
    arguments = [tensor("i", [9], np.int64)], [node("Gather", "t i", "y")], {"t": support.random(2)}
    assert feeds_for(*arguments)["i"].max() < 2
    np.savez(tmp_path / "wrong.npz", np.arange(9))
    with pytest.raises(InputError, match=r"do not fit.*out of data bounds"):
        feeds_for(*arguments, file=tmp_path / "wrong.npz")


def test_a_speedup_pairs_the_rounds_so_that_drift_cancels():
    assert Timing((1, 2, 4)).speedup_over(Timing((2, 4, 8))) == Speedup(2, 2, 2)


def test_engines_take_turns_at_going_first():
    calls = []
    timings = race({name: lambda n=name: calls.append(n) for name in "ab"}, 1e-9, pause=False)
    blocks = [name for name, last in zip(calls, [None, *calls], strict=False) if name != last]
    assert "".join(blocks[2:]) == "abab"
    assert [len(timing.rounds) for timing in timings.values()] == [3, 3]
