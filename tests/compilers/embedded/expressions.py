"""Graphs written as nested calls. Many go into one model, because each compile takes a while."""

import itertools
from dataclasses import dataclass, field

import numpy as np
import onnxruntime
import pytest

from omep.compilers.embedded.ir.printer import format_program
from omep.compilers.embedded.pipeline import generate, stages, survey
from omep.compilers.embedded.target import Target
from omep.graph.onnx_io import from_model
from omep.native.cpu import named_cpu
from tests.support import compiled_session, model, node, ort_session, random, tensor

NAN, INF = np.nan, np.inf

follows_recent_ort = pytest.mark.skipif(
    tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32),
    reason="at these edges omep follows ONNX Runtime 1.32, and older releases differ or crash",
)


@dataclass(frozen=True, eq=False)
class Input:
    #: One for each run. They repeat if another input has more.
    examples: tuple
    declared: tuple


@dataclass(frozen=True, eq=False)
class Call:
    op_type: str
    #: Inputs, results, arrays (which become constants), and ``None`` for one left out.
    operands: tuple
    attributes: dict = field(default_factory=dict)
    outputs: int = 1


@dataclass(frozen=True, eq=False)
class Result:
    call: Call
    index: int = 0


def _arrays(examples):
    seeds = itertools.count(sum(hash(e) % 997 for e in examples if isinstance(e, tuple)))
    return tuple(random(*e, seed=next(seeds)) if isinstance(e, tuple) else e for e in examples)


def fed(*examples):
    """An input whose sizes are dynamic where the examples differ. A tuple is a random float32."""
    arrays = _arrays(examples)
    sizes = zip(*(array.shape for array in arrays), strict=True)
    return Input(arrays, tuple(s[0] if len(set(s)) == 1 else None for s in sizes))


def dynamic(*examples):
    """An input with no static size."""
    arrays = _arrays(examples)
    return Input(arrays, (None,) * arrays[0].ndim)


def op(op_type, *operands, outputs=1, **attributes):
    call = Call(op_type, operands, attributes, outputs)
    return Result(call) if outputs == 1 else [Result(call, i) for i in range(outputs)]


def number(value, dtype=np.float32):
    return np.array(value, dtype)


def size_of(x, axis):
    return op("Gather", op("Shape", x), number([axis], np.int64))


class Model:
    def __init__(self, results, opset=24):
        self._names, self._nodes, self._constants, self._inputs = {}, [], {}, {}
        self.results = list(results)
        outputs = [self._name(result) for result in self.results]
        inputs = [tensor(n, x.declared, x.examples[0].dtype) for n, x in self._inputs.items()]
        self.proto = model(self._nodes, inputs, outputs, self._constants, opset)

    def _name(self, value):
        if value is None:
            return ""
        if isinstance(value, Result):
            return f"{self._name(value.call)}_{value.index}"
        if id(value) not in self._names:
            name = self._names[id(value)] = f"v{len(self._names)}"
            if isinstance(value, Call):
                inputs = [self._name(operand) for operand in value.operands]
                outputs = [f"{name}_{index}" for index in range(value.outputs)]
                self._nodes.append(node(value.op_type, inputs, outputs, **value.attributes))
            else:
                (self._inputs if isinstance(value, Input) else self._constants)[name] = value
        return self._names[id(value)]

    def feeds(self):
        for run in range(max(len(x.examples) for x in self._inputs.values())):
            yield {name: x.examples[run % len(x.examples)] for name, x in self._inputs.items()}

    def compare(self, got, wanted, run, tolerance):
        for index, (result, ours, theirs) in enumerate(zip(self.results, got, wanted, strict=True)):
            label = f"run {run}, output {index}: {result.call.op_type} {result.call.attributes}"
            if theirs.dtype.kind == "f":
                margin = tolerance * np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
                np.testing.assert_allclose(ours, theirs, 0, margin, err_msg=label, strict=True)
            else:
                np.testing.assert_array_equal(ours, theirs, err_msg=label, strict=True)


def on_this_cpu(proto, **options):
    return compiled_session(proto, optimize=False, **options)


def check(results, *, machine=on_this_cpu, tolerance=1e-5, opset=24, **options):
    """Compiled code gives ORT's answers, to this share of each output's largest value or of 1."""
    whole = Model(results, opset)
    session, reference = machine(whole.proto, **options), ort_session(whole.proto, optimize=False)
    for run, feed in enumerate(whole.feeds()):
        whole.compare(session.run(None, feed), reference.run(None, feed), run, tolerance)


def check_errors(result, opset=24):
    """The first feed is good. Each of the others raises ORT's class of error, and does no harm."""
    whole = Model([result], opset)
    session, reference = on_this_cpu(whole.proto), ort_session(whole.proto, optimize=False)
    good, *bad = whole.feeds()
    assert bad
    for run, feed in enumerate(bad, 1):
        with pytest.raises(Exception, match="ONNXRuntimeError") as theirs:
            reference.run(None, feed)
        with pytest.raises(Exception, match="ONNXRuntimeError") as ours:
            session.run(None, feed)
        assert ours.type is theirs.type, f"run {run}: {ours.value}\n{theirs.value}"
        whole.compare(session.run(None, good), reference.run(None, good), run, 1e-5)


def _target(**choices):
    return Target.for_cpu(named_cpu("avx2"), choices)


def source(results, opset=24, **choices):
    """The C that is generated for AVX2."""
    return generate(from_model(Model(results, opset).proto), _target(**choices)).text


def printed(results, after=None, opset=24, **choices):
    """The IR for AVX2 after a pass, or after ``lowering``; by default, as it is rendered."""
    for name, program in stages(from_model(Model(results, opset).proto), _target(**choices)):
        if name == after:
            return format_program(program)
    assert after is None
    return format_program(program)


def calls(results, kernel, opset=24, **choices):
    """How often the IR calls a kernel, such as ``f32_gemm``. ``run_loop`` counts the loops."""
    start = "  loop " if kernel == "run_loop" else f"  call {kernel}\n"
    lines = printed(results, None, opset, **choices).splitlines(keepends=True)
    return sum(line.startswith(start) for line in lines)


def refusals(results, opset=24):
    return list(survey(from_model(Model(results, opset).proto), _target()).refusals.values())
