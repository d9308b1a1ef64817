"""Many operators on images in one model, because each compile takes a while."""

import contextlib

import numpy as np

from omep.planning.tuning import trial
from tests.support import compiled_session, model, node, ort_session, random, tensor

GEOMETRIES = ("16x32", "8x16", "4x32", "4x16")
#: The share of the largest value that the documentation promises for a layer.
WINOGRAD_TOLERANCE = 1e-4


class Cases:
    """Each case reads inputs of its own, and gives one output."""

    def __init__(self, opset=19):
        self.opset = opset
        self.nodes, self.inputs, self.constants = [], [], {}
        self.examples, self.outputs = {}, {}

    def _name(self):
        return f"v{len(self.nodes)}_{len(self.inputs)}_{len(self.constants)}"

    def input(self, *shape, dynamic=False):
        """A dynamic one has a fixed number of channels only, or with "all" not even that."""
        name = self._name()
        declared = [None if dynamic else size for size in shape]
        if dynamic != "all":
            declared[1:2] = shape[1:2]
        self.inputs.append(tensor(name, declared))
        self.examples[name] = random(*shape, seed=len(self.inputs))
        return name

    def channels_last(self, *shape, dynamic=False):
        """An input that lies in memory as a convolution's result does."""
        name = self.input(shape[0], *shape[2:], shape[1])
        if dynamic:
            self.inputs[-1] = tensor(name, [None] * (len(shape) - 1) + [shape[1]])
        return self.apply("Transpose", name, perm=[0, len(shape) - 1, *range(1, len(shape) - 1)])

    def constant(self, array):
        name = self._name()
        self.constants[name] = array
        return name

    def weights(self, *shape):
        return self.constant(random(*shape, seed=len(self.constants)))

    def apply(self, op_type, *inputs, **attributes):
        name = self._name()
        self.nodes.append(node(op_type, inputs, [name], **attributes))
        return name

    def add(self, op_type, *inputs, **attributes):
        """As ``apply``, and the result is checked."""
        name = self.apply(op_type, *inputs, **attributes)
        shapes = [array.shape for i in inputs if (array := self.constants.get(i)) is not None]
        self.outputs[name] = f"case {len(self.outputs)}: {op_type} {shapes} {attributes}"
        return name

    def model(self):
        return model(self.nodes, self.inputs, list(self.outputs), self.constants, self.opset)

    def sessions(self, threads=2, dump_dir=None, **choices):
        """Compiled code with these kernel choices, and stock ONNX Runtime."""
        whole, options = self.model(), {"dump_dir": dump_dir} if dump_dir else {}
        with trial(tuple(choices.items())) if choices else contextlib.nullcontext():
            compiled = compiled_session(whole, threads=threads, optimize=False, **options)
        return compiled, ort_session(whole, optimize=False)

    def compare(self, sessions, feed=None, tolerance=1e-5):
        """The tolerance is a share of each output's largest finite value."""
        got, wanted = (session.run(None, self.examples | (feed or {})) for session in sessions)
        for label, a, b in zip(self.outputs.values(), got, wanted, strict=True):
            largest = np.abs(b[np.isfinite(b)]).max(initial=0)
            np.testing.assert_allclose(a, b, 0, tolerance * largest, err_msg=label, strict=True)

    def check(self, tolerance=1e-5, **choices):
        self.compare(sessions := self.sessions(**choices), tolerance=tolerance)
        return sessions


def conv(cases, x, *shape, bias=True, op="Conv", checked=True, **attributes):
    count = shape[0] if op == "Conv" else shape[1] * attributes.get("group", 1)
    operands = [x, cases.weights(*shape), *[cases.weights(count)] * bias]
    return (cases.add if checked else cases.apply)(op, *operands, **attributes)


def floats(*values):
    return np.array(values, np.float32)
