"""Pairs of products of bytes saturate if they do in the ORT that runs the region, and only then."""

import numpy as np
import onnxruntime
import pytest

import omep
from omep.native.cpu import host_cpu
from tests.compilers.embedded.expressions import Model, check, fed, number, op
from tests.support import CPU, PROVIDER, integers, random, session_options


def full_range_matmuls():
    results = []
    for k, n in [(256, 128), (37, 20)]:
        a = fed(*(integers(np.uint8, m, k) for m in (1, 5, 30)))
        results.append(op("MatMulInteger", a, integers(np.int8, k, n), number(3, np.uint8)))
    return results


@pytest.mark.parametrize("exact", ["0", "1"])
@pytest.mark.parametrize("cpu", ["portable", "avx2", None])
def test_code_for_any_cpu_follows_this_ort(cpu, exact, monkeypatch):
    if cpu == "avx2" and cpu not in host_cpu().features:
        pytest.skip("this CPU has no AVX2")
    if cpu:
        monkeypatch.setenv("OMEP_CPU", cpu)
    whole = Model(full_range_matmuls())
    ours, theirs = session_options(), session_options()
    for settings in (ours, theirs):
        settings.add_session_config_entry("session.x64quantprecision", exact)
    ours.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    proto = whole.proto.SerializeToString()
    session = omep.InferenceSession(proto, ours, [(PROVIDER, {"placement": "all"})])
    reference = onnxruntime.InferenceSession(proto, theirs, [CPU])
    for run, feed in enumerate(whole.feeds()):
        whole.compare(session.run(None, feed), reference.run(None, feed), run, 0)


@pytest.mark.parametrize("place", [(0, 0), (2, 100), (3, 100)])
def test_a_nan_has_no_say_in_a_quantized_range(place):
    x = random(4, 256)
    x[place] = np.nan
    # ORT may forget the extremes before a NaN, so each row ends with them.
    x[:, -20:-18] = 9, -7
    check(op("DynamicQuantizeLinear", fed(x), outputs=3))
