import graphlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omep.compilers.interface import Survey
from omep.graph.links import Links
from omep.graph.model import DType, Graph, Node, TensorType
from omep.options import Options
from omep.partition.placement import Partition, keep_quantized_groups_whole, partition

KERNEL = np.zeros((8, 8, 3, 3), np.float32)


def links_of(text, size=16):
    """Statements such as ``y Add a b``. Values that nothing reads are the outputs."""
    words = [statement.split() for statement in text.split(";")]
    return links_of_nodes([Node(op, tuple(inputs), (out,)) for out, op, *inputs in words], size)


def links_of_nodes(nodes, size=16):
    read = {name for node in nodes for name in (*node.inputs, *node.implicit_inputs)}
    made = [node.outputs[0] for node in nodes]
    types = dict.fromkeys([*read, *made], TensorType(DType.FLOAT32, (size,)))
    outputs = tuple(name for name in made if name not in read)
    return Links(Graph(tuple(nodes), ("x",), outputs, types, {"w": KERNEL}, {"": 18}))


def place(links, refused="", gains=None, **options):
    """Each region as the names of its values. ``gains`` is by op type, and 100 for the rest."""
    nodes = dict(enumerate(links.graph.nodes))
    refusals = {i: "refused" for i, node in nodes.items() if node.op_type in refused.split()}
    by_node = {i: (gains or {}).get(node.op_type, 100) for i, node in nodes.items()}
    result = partition(links, Survey(refusals, gains=by_node), Options(**options))
    assert sorted([*result.refusals, *(i for r in result.regions for i in r)]) == list(nodes)
    return [" ".join(nodes[i].outputs[0] for i in region) for region in result.regions]


OPS = ["Add", "Mul", "Odd", "Conv", "Relu", "MatMul", "Softmax"]
OPS += ["DequantizeLinear", "QuantizeLinear"]


@st.composite
def tangles(draw):
    nodes = []
    for index in range(draw(st.integers(1, 30))):
        earlier = st.sampled_from(["x", *(f"v{i}" for i in range(index))])
        inputs, implicit = (draw(earlier), draw(earlier)), draw(st.lists(earlier, max_size=1))
        op_type = draw(st.sampled_from(OPS))
        nodes.append(Node(op_type, inputs, (f"v{index}",), implicit_inputs=tuple(implicit)))
    return links_of_nodes(nodes)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(tangles(), st.sampled_from(["auto", "all"]), st.sampled_from([-50, 0, 100]))
def test_regions_form_no_cycle_and_split_no_quantized_group(links, placement, gain):
    regions = place(links, "Odd", {"Mul": gain, "Add": gain}, placement=placement)
    unit = {name: region for region in regions for name in region.split()}
    sorter = graphlib.TopologicalSorter()
    for node in links.graph.nodes:
        own = unit.get(node.outputs[0], node.outputs[0])
        read = (*node.inputs, *node.implicit_inputs)
        sorter.add(own, *({unit.get(name, name) for name in read} - {own}))
        for name in set(read) - {"x"}:
            if links.op_type(links.producer[name]) == "DequantizeLinear":
                assert unit.get(name) == unit.get(node.outputs[0])
        assert node.op_type != "Odd" or node.outputs[0] not in unit
    sorter.prepare()


def test_a_path_through_ort_parts_two_regions_and_nothing_else_does():
    assert place(links_of("a Abs x; b Odd a; c Add a b; d Neg a"), "Odd") == ["a d", "c"]
    assert place(links_of("a Abs x; b Odd x; c Add a b"), "Odd") == ["a c"]


def test_what_a_body_reads_is_a_path_too():
    branch = Node("If", ("x",), ("b",), implicit_inputs=("a",))
    links = links_of_nodes([Node("Abs", ("x",), ("a",)), branch, Node("Add", ("a", "b"), ("c",))])
    assert place(links, "If") == ["a", "c"]
    assert links.cut([0], links.graph.types).outputs == ("a",)


def test_a_mask_joins_the_region_that_uses_it():
    links = links_of("m Neg x; a Abs x; b Odd a; c Add b m")
    assert place(links, "Odd") == ["a", "m c"]


def test_exclude_ops():
    links = links_of("a Abs x; b Neg a; c Exp b")
    assert place(links, exclude_ops=frozenset({"Neg"})) == ["a", "c"]


QUANTIZED = """p QuantizeLinear x; a DequantizeLinear p; k DequantizeLinear w; b Conv a k;
    r Relu b; q QuantizeLinear r; y Neg q"""


@pytest.mark.parametrize("refused", ["Conv", "DequantizeLinear", "Relu"])
def test_a_quantized_group_leaves_together(refused):
    assert place(links_of(QUANTIZED), refused, placement="all") == ["p", "y"]


def test_a_dequantize_waits_for_its_operator():
    links = links_of("p QuantizeLinear x; a DequantizeLinear p; o Odd p; b Add a o")
    assert place(links, "Odd", placement="all") == ["p", "a b"]


def test_pieces_that_split_a_quantized_group_are_dropped():
    pieces = Partition([(0,), (1, 2), (3, 4, 5), (6,)], {})
    result = keep_quantized_groups_whole(links_of(QUANTIZED), pieces)
    assert (result.regions, sorted(result.refusals)) == ([(0,), (6,)], [1, 2, 3, 4, 5])


@pytest.mark.parametrize(
    ("pattern", "refused"),
    [
        ("a MatMul x w; z Add a w", "MatMul"),
        ("a Conv x w; b Relu a; c MaxPool b; z Add c b", "Conv"),
        ("a Div x w; b Erf a; c Add b w; d Mul x c; z Mul d w", "Erf"),
        ("a MatMul x x; b Div a w; c Add b x; d Softmax c; z MatMul d x", "Softmax"),
        ("a DynamicQuantizeLinear x; b MatMulInteger a w; c Cast b; d Mul c w; z Add d w", "Cast"),
        (
            "m ReduceMean x; a Sub x m; b Pow a w; c ReduceMean b; d Add c w; e Sqrt d;"
            "f Div a e; g Mul f w; z Add g w",
            "Pow",
        ),
    ],
)
def test_auto_leaves_alone_what_ort_would_fuse(pattern, refused):
    links = links_of(f"{pattern}; y Neg z")
    assert place(links, refused) == ["y"]
    assert "z" in " ".join(place(links, refused, placement="all")).split()


NETWORK = """s Sub x w; p QuantizeLinear s; a DequantizeLinear p; b Conv a w; q QuantizeLinear b;
    c DequantizeLinear q; d Odd c; r QuantizeLinear d; e DequantizeLinear r; f Gemm e w;
    t QuantizeLinear f; g DequantizeLinear t; h Abs g; y Neg h"""


def test_a_quantized_network_stays_whole_if_a_layer_that_multiplies_stays():
    links = links_of(NETWORK)
    assert place(links, "Conv") == place(links, gains={"Conv": -10_000}) == ["s", "y"]
    assert place(links, "Odd") == ["s p a b q", "e f t g h y"]


def test_a_quantized_network_stays_whole_if_a_pool_before_a_convolution_stays():
    pooled = NETWORK.replace("Odd", "MaxPool")
    assert place(links_of(pooled), "MaxPool") == ["s p a b q", "e f t g h y"]
    assert place(links_of(pooled.replace("Gemm", "Conv")), "MaxPool") == ["s", "y"]


def test_the_reason_says_when_speed_decided():
    links = links_of(f"{NETWORK}; m MatMul x x; n Add m w; o Neg x")
    refusals = {i: "refused" for i, n in enumerate(links.graph.nodes) if n.op_type == "MatMul"}
    result = partition(links, Survey(refusals, gains={3: -1.0}), Options())
    reasons = [reason for i, reason in result.refusals.items() if i not in refusals]
    assert all(reason.startswith("declined for speed") for reason in reasons)
    assert result.regions == []


def test_a_stretch_must_pay_for_its_boundary():
    text = "a Odd x; b Abs a; c Odd b"
    assert place(links_of(text), "Odd") == ["b"]
    assert place(links_of(text, size=10**6), "Odd") == []
    assert place(links_of(text, size=10**6), "Odd", placement="all") == ["b"]
    assert place(links_of("b Abs x", size=10**6)) == ["b"]


def test_views_alone_are_never_worth_a_copy():
    assert place(links_of("a Odd x; b Reshape a w; c Squeeze b; d Odd c"), "Odd") == []


def test_a_slow_node_is_carried_if_the_stretch_still_wins():
    links = links_of("a Abs x; b Exp a; c Neg b")
    assert place(links, gains={"Exp": -50}) == ["a b c"]
    assert place(links, gains={"Exp": -500}) == ["a", "c"]


def test_a_compiler_without_gains_takes_everything():
    result = partition(links_of("a MatMul x w; b Add a w"), Survey({0: "refused"}), Options())
    assert result.regions == [(1,)]


def test_a_long_graph_needs_no_recursion_and_no_square_of_time():
    steps = (f"v{i + 1} {'Odd' if i % 4 == 3 else 'Sub'} v{i} v{i // 2}" for i in range(20_000))
    assert len(place(links_of(";".join(steps)), "Odd")) == 5_000
