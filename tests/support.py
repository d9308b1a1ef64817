"""Builders of small models, and the comparison with stock ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import omep

PROVIDER = "OnnxMlirProvider"
CPU = "CPUExecutionProvider"


def _names(names):
    return names.split() if isinstance(names, str) else list(names)


def node(op_type, inputs, outputs, **attributes):
    """Names are a list, or a string with spaces between them. Arrays become tensors."""
    attributes = {
        key: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for key, value in attributes.items()
    }
    return helper.make_node(op_type, _names(inputs), _names(outputs), **attributes)


def tensor(name, shape, dtype=np.float32):
    """A size is a number, a name or ``None``; a shape of ``None`` has no known rank."""
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


def _declare(values):
    if isinstance(values, dict):
        return [
            tensor(name, given.shape, given.dtype)
            if isinstance(given, np.ndarray | np.generic)
            else tensor(name, given)
            for name, given in values.items()
        ]
    return [onnx.ValueInfoProto(name=v) if isinstance(v, str) else v for v in _names(values)]


def graph(nodes, inputs, outputs, constants=None):
    """Inputs and outputs are lists of ``tensor``, or dicts from a name to a float32 shape or to
    an example array. Outputs may be bare names, whose types ONNX Runtime infers."""
    tensors = [numpy_helper.from_array(np.asarray(v), k) for k, v in (constants or {}).items()]
    return helper.make_graph(nodes, "graph", _declare(inputs), _declare(outputs), tensors)


def model(nodes, inputs, outputs, constants=None, opset=18, functions=()):
    """The arguments are those of ``graph``."""
    domains = {n.domain for n in nodes} - {""}
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(d, 1) for d in sorted(domains))]
    return helper.make_model(
        graph(nodes, inputs, outputs, constants),
        opset_imports=opsets,
        ir_version=10,
        functions=functions,
    )


def random(*shape, seed=0, dtype=np.float32):
    """Normal values, which depend on the seed and the shape."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def integers(dtype, *shape, seed=0, bits=8):
    low = 0 if dtype == np.uint8 else -(2 ** (bits - 1))
    return np.random.default_rng([seed, *shape]).integers(low, low + 2**bits, shape).astype(dtype)


def int64(*values):
    return np.array(values, np.int64)


def _source(model):
    return model.SerializeToString() if isinstance(model, onnx.ModelProto) else model


def session_options(threads=2, optimize=True, config=None):
    """Idle threads do not spin, for tests keep many sessions alive on few cores."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.log_severity_level = 4
    if not optimize:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for key, value in {"session.intra_op.allow_spinning": "0", **(config or {})}.items():
        settings.add_session_config_entry(key, value)
    return settings


def ort_session(model, threads=1, optimize=True):
    return onnxruntime.InferenceSession(_source(model), session_options(threads, optimize), [CPU])


def provider_session(model, *, threads=2, optimize=True, config=None, **options):
    """Claims all that it can, and raises if a compile fails. Other nodes run on ONNX Runtime."""
    options = {"compiler": "embedded", "placement": "all", "on_error": "raise", **options}
    settings = session_options(threads, optimize, config)
    return omep.InferenceSession(_source(model), settings, [(PROVIDER, options)])


def compiled_session(model, *, left=(), **options):
    """A session that runs compiled code, and leaves just the op types ``left`` on ORT."""
    session = provider_session(model, **options)
    report = session.report()
    assert report.regions, f"nothing was compiled:\n{report}"
    assert {n.op_type for n in report.left_on_ort} == set(_names(left)), f"\n{report}"
    return session


def assert_same_outputs(actual, expected, rtol=1e-4, atol=1e-5):
    assert len(actual) == len(expected)
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        label = f"output {index}"
        if isinstance(wanted, list):
            assert_same_outputs(got, wanted, rtol, atol)
        elif wanted.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, rtol, atol, err_msg=label, strict=True)
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=label, strict=True)


def assert_matches_ort(model, feeds, *, rtol=1e-4, atol=1e-5, **options):
    """Run one feed, or a list of them, through one ``compiled_session``, which is returned."""
    session, reference = compiled_session(model, **options), ort_session(model)
    for feed in [feeds] if isinstance(feeds, dict) else feeds:
        assert_same_outputs(session.run(None, feed), reference.run(None, feed), rtol, atol)
    return session
