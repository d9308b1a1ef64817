"""A graph as it grows. ORT runs each new node at once, so every value is known under each feed."""

import random

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from tools.random_graphs.case import Case, Value, make_model
from tools.sessions import settings

#: What each feed is for. ORT always accepts the first.
FEEDS = USUAL, OTHER, ONES, EMPTY, NOT_FINITE, BAD = range(6)
FLOAT = (np.float32,)
NUMBERS = (*FLOAT * 8, np.int64, np.int64, np.int32, np.float64, np.uint8, np.int8)
ANY = (*NUMBERS, np.bool_)

_SIZES = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 15, 16, 17, 24, 31, 33, 49, 70, 130)
#: One graph in so many has float16 where the others have float32.
_HALF_EVERY = 12


class RejectedError(Exception):
    """The step does not fit the graph. Another is tried."""


def need(condition):
    if not condition:
        raise RejectedError


def is_static(size):
    return np.min(size) == np.max(size)


class Draft:
    feeds = tuple(FEEDS)
    value_type = Value
    most_elements = 60_000
    #: An intermediate that is also an output is the commonest near miss of a fused pattern.
    exposed_share = 0.08

    def __init__(self, seed, opset):
        self.seed, self.opset = seed, opset
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.values = [], {}
        self.float = np.float16 if seed % _HALF_EVERY == _HALF_EVERY - 1 else np.float32
        #: The values that later steps may build on.
        self.open = []

    def chance(self, probability):
        return self.random.random() < probability

    def choose(self, *options):
        return self.random.choice(options)

    def axis(self, rank):
        return self.random.randrange(-rank, rank)

    def axes(self, rank):
        chosen = self.random.sample(range(rank), self.random.randint(1, rank))
        return [axis - rank * self.chance(0.3) for axis in chosen]

    def size(self, *, most=130, dynamic=0.5):
        """One for each feed."""
        options = [size for size in _SIZES if size <= most]
        size = np.full(len(FEEDS), self.choose(*options))
        if self.chance(dynamic):
            size[OTHER] = self.choose(*options)
            size[ONES] = self.choose(1, 1, 2)
            size[EMPTY] = self.choose(0, 0, 1, 3)
        return size

    def width(self, *small):
        """A layer's number of outputs."""
        return self.choose(*small)

    def own_type(self, dtype):
        return self.float if dtype == np.float32 else dtype

    def shape(self, rank):
        most = (130, 130, 70, 17, 9, 6)[rank]
        return [self.size(most=most) for _ in range(rank)]

    def keep(self, arrays, **facts):
        arrays = tuple(arrays)
        sizes = self.value_type("", arrays, ()).sizes
        # Sizes that agree at first share a name, whatever later feeds do.
        declared = tuple(
            int(size[0])
            if is_static(size) and self.chance(0.9)
            else self.choose(f"g{self.seed}_n{size[0]}", None)
            for size in sizes
        )
        value = self.value_type(f"g{self.seed}_v{len(self.values)}", arrays, declared, **facts)
        self.values[value.name] = value
        return value

    def constant(self, array, dtype=None):
        with np.errstate(over="ignore"):
            array = np.array(array, self.own_type(dtype))
        return self.keep([array] * len(self.feeds), is_constant=True)

    def integers(self, *values):
        return self.constant(values, np.int64)

    def _contents(self, shape, dtype, feed):
        need(np.prod(shape) <= self.most_elements)
        if dtype == np.bool_:
            return np.array(self.numbers.random(shape) < 0.7)
        if np.dtype(dtype).kind != "f":
            return np.array(self.numbers.integers(-9, 10, shape)).astype(dtype)
        array = np.array(self.numbers.standard_normal(shape), dtype)
        if feed == NOT_FINITE and array.size and self.chance(0.6):
            for _ in range(self.choose(1, 1, 3)):
                array.flat[self.random.randrange(array.size)] = self.choose(np.nan, np.inf, -np.inf)
        return array

    def operand(self, sizes, dtype=np.float32, *, constant=0.4, contents=None):
        """A new input or weight. In the bad feed, one of its sizes may not fit."""
        sizes = [np.broadcast_to(size, len(FEEDS)).copy() for size in sizes]
        dtype = self.own_type(dtype)
        contents = contents or (lambda shape, feed: self._contents(shape, dtype, feed))
        if all(map(is_static, sizes)) and self.chance(constant):
            return self.constant(contents([size[0] for size in sizes], USUAL), dtype)
        dynamic = [size for size in sizes if not is_static(size)]
        if dynamic and self.chance(0.2):
            self.choose(*dynamic)[BAD] += 1
        shapes = ([size[feed] for size in sizes] for feed in self.feeds)
        return self.keep(np.array(contents(s, feed), dtype) for feed, s in enumerate(shapes))

    def broadcastable(self, sizes, *, lower_rank=True):
        """Sizes that broadcast to these, some of them only under one feed."""
        sizes = sizes[self.random.randint(0, len(sizes)) :] if lower_rank else sizes
        result = [np.ones_like(size) if self.chance(0.25) else size.copy() for size in sizes]
        for size in result:
            if self.chance(0.25):
                size[self.choose(OTHER, EMPTY)] = 1
            if self.chance(0.1) and size[ONES] == 1 and not is_static(size):
                size[ONES] = 3
        return result

    def indices(self, sizes, limits, dtype=np.int64):
        """Within the limits, which run along the last axis, but for the bad feed."""

        def contents(shape, feed):
            limit = np.maximum([limit[feed] for limit in limits], 1)
            limit = limit if len(limit) > 1 else limit[0]
            array = np.array(self.numbers.integers(-limit, limit, shape))
            if feed == BAD and array.size and self.chance(0.5):
                far = np.iinfo(dtype)
                bad = self.choose(np.max(limit), -np.max(limit) - 1, far.max, far.min)
                array.flat[self.random.randrange(array.size)] = bad
            return array

        return self.operand(sizes, dtype, contents=contents)

    def pick(self, dtypes=ANY, ranks=range(6), *, exact=False):
        """Most often a recent result, else a new input."""
        dtypes = [*map(self.own_type, dtypes)]
        fitting = [
            value
            for value in self.open
            if value.dtype in dtypes and value.rank in ranks and (value.is_exact or not exact)
        ]
        if fitting and self.chance(0.93):
            return fitting[-1] if self.chance(0.65) else self.choose(*fitting)
        rank = self.choose(*(rank for rank in (0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5) if rank in ranks))
        value = self.operand(self.shape(rank), self.choose(*dtypes), constant=0.05)
        self.open.append(value)
        return value

    def partner(self, x, dtype=None, *, exact=False):
        """Something to combine it with, element by element."""
        dtype = dtype or x.dtype
        if self.chance(0.4):
            for other in self.random.sample(self.open, len(self.open)):
                pairs = zip(x.sizes[::-1], other.sizes[::-1], strict=False)
                fits = all(np.all((a == b) | (a == 1) | (b == 1)) for a, b in pairs)
                if fits and other.dtype == dtype and (other.is_exact or not exact):
                    return other
        return self.operand(self.broadcastable(x.sizes, lower_rank=self.chance(0.6)), dtype)

    def add(self, op_type, *inputs, rounds=False, outputs=1, **attributes):
        """``rounds`` says that engines may round its float results differently."""
        given = list({value.name: value for value in inputs if value}.values())
        names = [f"g{self.seed}_v{len(self.values) + i}" for i in range(outputs)]
        for key, attribute in attributes.items():
            if isinstance(attribute, np.ndarray):
                attributes[key] = numpy_helper.from_array(attribute)
        node = helper.make_node(op_type, [v.name if v else "" for v in inputs], names, **attributes)
        runs = self.run(node, given)
        # ORT keeps float32 between some operators on float16, and rounds between others.
        rounds = rounds or runs[0][0].dtype == np.float16
        is_exact = not rounds and all(value.is_exact for value in given)
        results = [
            self.keep(
                (run and run[i] for run in runs), is_exact=is_exact or runs[0][i].dtype.kind != "f"
            )
            for i in range(outputs)
        ]
        self.nodes.append(node)
        return results[0] if outputs == 1 else results

    def add_with_axes(self, op_type, x, axes, since, **attributes):
        """Axes are an attribute at first, and an input ``since`` some opset."""
        if self.opset >= since:
            return self.add(op_type, x, self.integers(*axes), **attributes)
        return self.add(op_type, x, axes=axes, **attributes)

    def run(self, node, given):
        loose = [Value(v.name, v.arrays, (None,) * v.rank, v.is_constant) for v in given]
        model = make_model([node], loose, node.output, self.opset).SerializeToString()
        try:
            session = onnxruntime.InferenceSession(model, settings(optimize=False))
        except Exception:
            raise RejectedError from None
        runs = []
        for feed in self.feeds:
            arrays = {v.name: v.arrays[feed] for v in given if not v.is_constant}
            runs.append(None)
            if all(array is not None for array in arrays.values()):
                try:
                    runs[feed] = session.run(None, arrays)
                except Exception:
                    need(feed == BAD or (feed != USUAL and self.chance(0.3)))
        for run in filter(None, runs):
            for array, usual in zip(run, runs[USUAL], strict=True):
                need(array.ndim == usual.ndim <= 5 and array.size <= self.most_elements)
        return runs

    def case(self):
        made = {name for node in self.nodes for name in node.output}
        results = [value.name for value in self.open if value.name in made]
        whole = Case(self.seed, self.opset, tuple(self.nodes), self.values, (), self.feeds)
        nodes = whole.with_outputs(results).nodes
        read = {name for node in nodes for name in node.input}
        names = [name for node in nodes for name in node.output]
        outputs = [n for n in names if n not in read or self.chance(self.exposed_share)]
        return whole.with_outputs(outputs)
