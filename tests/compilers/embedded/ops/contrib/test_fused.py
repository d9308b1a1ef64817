"""ORT's own operators, as models that its optimiser has saved hold them."""

import functools

from tests.compilers.embedded.expressions import (
    check,
    check_errors,
    dynamic,
    fed,
    follows_recent_ort,
    op,
)
from tests.support import random

contrib = functools.partial(op, domain="com.microsoft")


@follows_recent_ort
def test_activations():
    x, bias = fed((2, 3, 20), (1, 1, 20)), random(20)
    results = [contrib(name, x) for name in ("Gelu", "FastGelu", "QuickGelu")]
    results += [contrib(name, x, bias) for name in ("BiasGelu", "FastGelu")]
    check([*results, contrib("QuickGelu", x, alpha=1.0)])
    check_errors(contrib("BiasGelu", dynamic((2, 20), (2, 1)), bias))


def test_products():
    x = fed((3, 3, 3, 3))
    flags = ("transA", "transB", "transBatchA", "transBatchB")
    results = [contrib("FusedMatMul", x, x, alpha=0.5, **{flag: 1}) for flag in flags]
    check([*results, contrib("FusedMatMul", x, x, **dict.fromkeys(flags, 1))])


def test_gemms_with_an_activation():
    operands = fed((5, 12)), random(20, 12), random(20)
    activations = [{"activation": "Tanh"}, {"activation": "LeakyRelu", "activation_alpha": 0.3}]
    check([contrib("FusedGemm", *operands, transB=1, alpha=0.5, **a) for a in activations])


def test_norms_with_a_residual():
    x, shared = fed((2, 3, 20), (1, 5, 20)), fed((1, 3, 20), (1, 5, 20))
    vectors = [random(20, seed=seed) for seed in range(3)]
    results = [contrib("SkipLayerNormalization", x, shared, *vectors[:n]) for n in (1, 2, 3)]
    results += [contrib("SkipSimplifiedLayerNormalization", x, x, *vectors[:n]) for n in (1, 2)]
    check(results)
