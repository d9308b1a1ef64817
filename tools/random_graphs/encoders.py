"""Small encoders on padded batches, and near misses of them.

They try the proof that padded tokens reach no output, and the rewrite that drops unread rows.
"""

import contextlib
from dataclasses import replace

import numpy as np
from onnx import helper

from tools.random_graphs.draft import BAD, EMPTY, NOT_FINITE, OTHER, Draft, RejectedError, need
from tools.random_graphs.generate import any_step
from tools.random_graphs.shapes import vector

_FUSED = {"domain": "com.microsoft", "rounds": True}
_END = 2**63 - 1
#: The chance, at each place where there could be one, of a step that the proof must not pass.
_NEAR_MISS = 0.1


class _Encoder:
    def __init__(self, d):
        self.d = d
        # Some of ORT's fused operators crash on an empty tensor.
        self.is_fused = d.float == np.float32 and d.chance(0.25)
        self.batch, self.tokens = d.size(most=5, dynamic=0.8), d.size(most=33, dynamic=0.8)
        self.tokens[self.tokens < 3] += 4 * d.chance(0.9)
        for size in (self.batch, self.tokens):
            size[EMPTY] = max(size[EMPTY], self.is_fused)
        self.heads, self.size = d.choose(1, 2, 3), d.choose(2, 4, 8)
        self.width = self.heads * self.size
        self.is_wild = not self.is_fused and d.chance(0.5)
        self.mask, self.masks = self.new_mask(), []

    def new_mask(self):
        d, dtype = self.d, self.d.choose(np.int64, np.int64, np.int32, np.bool_, np.float32)

        def contents(shape, feed):
            lengths = d.numbers.integers(1, shape[1] + 2, (shape[0], 1))
            mask = (np.arange(shape[1]) < lengths).astype(float)
            if feed == OTHER:
                return d.choose(mask, mask[:, ::-1], mask * (d.numbers.random(shape) < 0.7))
            if feed == BAD and mask.size:
                mask[d.random.randrange(shape[0])] *= d.choose(0, 1)
                mask.flat[d.random.randrange(mask.size)] = d.choose(0, 0.5, 2, -1)
            return mask

        return d.operand([self.batch, self.tokens], dtype, constant=0, contents=contents)

    def number(self, value):
        return self.d.constant(value, np.float32)

    def weight(self, *shape):
        return self.number(self.d.numbers.normal(0, shape[0] ** -0.5, shape))

    def cast(self, x, dtype=np.float32):
        to = helper.np_dtype_to_tensor_dtype(np.dtype(self.d.own_type(dtype)))
        return self.d.add("Cast", x, to=to)

    def unsqueezed(self, x, *axes):
        return self.d.add_with_axes("Unsqueeze", x, axes, 13)

    def reduced(self, op_type, x, axis, keepdims=1):
        since = 13 if op_type == "ReduceSum" else 18
        return self.d.add_with_axes(op_type, x, [axis], since, keepdims=keepdims, rounds=True)

    def sliced(self, x, start, end, axis=1, step=1):
        return self.d.add("Slice", x, *map(self.d.integers, (start, end, axis, step)))

    def shaped_like(self, x, like, *last):
        """With the batch and the tokens of ``like``."""
        d = self.d
        if x.rank > 2 and d.chance(0.5):
            return d.add("Reshape", x, d.integers(0, 0, *last))
        return d.add("Reshape", x, vector(d, [self.sliced(d.add("Shape", like), 0, 2, 0), *last]))

    def positions(self, like):
        d = self.d
        count = d.add("Gather", d.add("Shape", like), d.constant(1, np.int64))
        return self.cast(d.add("Range", d.constant(0, np.int64), count, d.constant(1, np.int64)))

    def column(self, dtype=np.float32):
        return self.cast(self.unsqueezed(self.mask, 2), dtype)

    def states(self):
        d, sizes = self.d, [self.batch, self.tokens]
        if not self.is_wild and d.chance(0.5):
            ids = d.operand(sizes, np.int64, constant=0)
            x = d.add("Gather", self.number(d.numbers.normal(size=(10, self.width))), ids)
            return self.normalized(x) if d.chance(0.5) else x

        def contents(shape, feed):
            array = d.numbers.normal(size=shape)
            if feed == NOT_FINITE and self.is_wild and array.size:
                array[d.random.randrange(shape[0]), -1, 0] = d.choose(np.nan, np.inf, -np.inf)
            return array

        return d.operand([*sizes, self.width], constant=0, contents=contents)

    def linear(self, x, columns=None):
        d, columns = self.d, columns or self.width
        weights, bias = self.weight(self.width, columns), self.weight(columns)
        if x.rank == 3 and d.chance(0.15):
            rows = d.add("Reshape", x, d.integers(-1, self.width))
            return self.shaped_like(d.add("Gemm", rows, weights, bias, rounds=True), x, columns)
        product = d.add("MatMul", x, weights, rounds=True)
        return d.add("Add", product, bias) if d.chance(0.5) else product

    def normalized(self, x):
        d = self.d
        if d.opset >= 17 and d.chance(0.7):
            return d.add("LayerNormalization", x, self.weight(self.width), epsilon=0.1, rounds=True)
        x = d.add("Sub", x, self.reduced("ReduceMean", x, -1))
        variance = self.reduced("ReduceMean", d.add("Mul", x, x), -1)
        return d.add("Div", x, d.add("Sqrt", d.add("Add", variance, self.number(0.1))))

    def layer_mask(self):
        """Now and then one that hides other tokens than the rest of the graph does."""
        d = self.d
        match d.choose("other", "reversed", "opposite") if d.chance(_NEAR_MISS) else None:
            case "other":
                return self.new_mask()
            case "reversed":
                return self.sliced(self.mask, -1, -_END, step=-1)
            case "opposite":
                return d.add("Not", self.cast(self.mask, np.bool_))
        return self.mask

    def seen(self, dtype):
        """Over (batch, 1, queries, keys), with 1 for the queries if they all see the same."""
        d, mask = self.d, self.cast(self.layer_mask())
        self.masks.append(mask)
        seen = self.unsqueezed(mask, 1, d.choose(2, 3) if d.chance(_NEAR_MISS) else 2)
        match d.choose("keys", "keys", "keys", "both", "earlier", "later"):
            case "both":
                seen = d.add("Mul", seen, self.unsqueezed(mask, 1, 3))
            case "earlier" | "later" as side:
                places = self.positions(self.mask)
                pairs = (self.unsqueezed(places, axis) for axis in (0, 1))
                is_hidden = d.add("Greater" if side == "earlier" else "Less", *pairs)
                seen = d.add("Where", is_hidden, self.number(0), seen)
        return self.cast(seen, dtype)

    def penalty(self):
        """Near -10000, a float32 keeps too little of a score for two engines to agree."""
        lowest = np.finfo(self.d.float).min
        return float(self.d.choose(-4, 0, -1e9) if self.d.chance(_NEAR_MISS) else lowest)

    def bias(self):
        d = self.d
        if d.chance(0.5):
            hidden = d.add("Sub", self.number(1), self.seen(np.float32))
            return d.add("Mul", hidden, self.number(self.penalty()))
        return d.add("Where", self.seen(np.bool_), self.number(0), self.number(self.penalty()))

    def masked(self, scores):
        d = self.d
        if d.chance(0.2):
            scores = d.add("Add", scores, self.weight(self.heads, 1, 1))
        if d.chance(0.6):
            scores = d.add("Add", scores, self.bias())
        else:
            hidden = self.number(d.choose(self.penalty(), -np.inf))
            scores = d.add("Where", self.seen(np.bool_), scores, hidden)
        if not d.chance(_NEAR_MISS):
            return scores
        # Each may undo the mask.
        match d.choose("Tanh", "Max", "Mul"):
            case "Tanh":
                return d.add("Tanh", scores, rounds=True)
            case "Max":
                return d.add("Max", scores, self.number(-5))
        return d.add("Mul", scores, d.choose(self.number(0), self.seen(np.float32)))

    def by_head(self, x, perm=(0, 2, 1, 3)):
        split = self.shaped_like(self.linear(x), x, self.heads, self.size)
        return self.d.add("Transpose", split, perm=perm)

    def fused_attention(self, x):
        d, mask = self.d, self.cast(self.layer_mask(), np.int32)
        attributes = {"num_heads": self.heads, "mask_filter_value": self.penalty(), **_FUSED}
        attributes["unidirectional"] = d.choose(0, 0, 1)
        if d.chance(0.3):
            lengths = self.reduced("ReduceSum", self.cast(mask), 1)
            self.masks.append(d.add("Less", self.positions(x), lengths))
            mask = self.cast(d.add("Reshape", lengths, d.integers(-1)), np.int32)
        else:
            self.masks.append(mask)
        if d.chance(0.5):
            weights = self.weight(self.width, 3 * self.width), self.weight(3 * self.width)
            return d.add("Attention", x, *weights, mask, **attributes)
        inputs = [self.linear(x) for _ in "qkv"]
        return d.add("MultiHeadAttention", *inputs, None, mask, **attributes)

    def attention(self, x):
        d = self.d
        if self.is_fused:
            return self.fused_attention(x)
        q, v = self.by_head(x), self.by_head(x)
        if d.opset >= 23 and not self.is_wild and d.chance(0.5):
            mask = self.seen(np.bool_) if d.chance(0.5) else self.bias()
            tokens = self.sliced(d.add("Shape", x), 1, 2, 0)
            mask = d.add("Expand", mask, vector(d, [1, 1, tokens, tokens]))
            inputs = q, self.by_head(x), v, mask
            mixed = d.add("Attention", *inputs, is_causal=d.choose(0, 0, 1), rounds=True)
        else:
            scores = d.add("MatMul", q, self.by_head(x, (0, 2, 3, 1)), rounds=True)
            scores = self.masked(d.add("Div", scores, self.number(self.size**0.5)))
            weights = d.add("Softmax", scores, axis=2 if d.chance(_NEAR_MISS / 2) else 3)
            mixed = d.add("MatMul", weights, v)
        return self.shaped_like(d.add("Transpose", mixed, perm=[0, 2, 1, 3]), x, self.width)

    def by_token(self, x):
        d = self.d
        match d.choose("activation", "norm", "gate", "swap", "softmax", "position", "masked"):
            case "activation":
                return d.add(d.choose("Relu", "Tanh", "Sigmoid"), self.linear(x), rounds=True)
            case "norm":
                return self.normalized(x)
            case "gate":
                return d.add("Mul", x, d.add("Sigmoid", self.linear(x), rounds=True))
            case "swap":
                parts = self.sliced(x, 1, _END, 2), self.sliced(x, 0, 1, 2)
                return d.add("Concat", *parts, axis=2)
            case "softmax":
                return d.add("Softmax", x, axis=2, rounds=True)
            case "position":
                return d.add("Add", x, d.add("Sin", self.unsqueezed(self.positions(self.mask), 1)))
        return d.add("Mul", x, self.column())

    def across_tokens(self, x):
        """Or one that makes NaN of a padded token."""
        d, axis = self.d, self.d.choose(0, 1, 1, 1)
        match d.choose("rolled", "reversed", "sum", "centred", "token", "conv", "0/0", None, None):
            case "rolled":
                parts = self.sliced(x, 1, _END, axis), self.sliced(x, 0, 1, axis)
                return d.add("Concat", *parts, axis=axis)
            case "reversed":
                return self.sliced(x, -1, -_END, axis, -1)
            case "sum":
                along = d.constant(axis, np.int64)
                return d.add("CumSum", x, along, reverse=d.choose(0, 1), rounds=True)
            case "centred":
                return d.add("Sub", x, self.reduced("ReduceMean", x, axis))
            case "token":
                start = d.choose(0, 1, -1)
                return d.add("Add", x, self.sliced(x, start, start + 1 or _END, axis))
            case "conv":
                x, filters = d.add("Transpose", x, perm=[0, 2, 1]), self.weight(self.width, 1, 3)
                pads = d.choose([1, 1], [2, 0])
                x = d.add("Conv", x, filters, pads=pads, group=self.width, rounds=True)
                return d.add("Transpose", x, perm=[0, 2, 1])
            case "0/0":
                x = d.add("Mul", x, self.column())
                return d.add("Div", x, self.reduced("ReduceL2", x, 2))
        return self.anything(x)

    def anything(self, x):
        """A step of the other graphs. If its result cannot take the place of x, it is an output."""
        outputs, self.d.open = self.d.open, [x]
        try:
            y = any_step(self.d)
        finally:
            self.d.open = outputs
        if y.dtype == x.dtype and np.array_equal(y.sizes, x.sizes):
            return y
        outputs.append(y)
        return x

    def some_tokens(self, x):
        d, axis = self.d, self.d.choose(0, 2) if self.d.chance(_NEAR_MISS) else 1
        match d.choose("first", "first", "one", "range", "last real"):
            case "first":
                return d.add("Gather", x, d.constant(d.choose(0, [0]), np.int64), axis=axis)
            case "one":
                index = d.choose(1, 2, -1, -1, -2, [0, 2], [[0]])
                return d.add("Gather", x, d.constant(index, np.int64), axis=axis)
            case "range":
                start, end = d.choose((0, 1), (0, 2), (1, 3), (-1, _END), (-2, _END), (-3, -1))
                return self.sliced(x, start, end, axis, d.choose(1, 1, 1, 2))
        need(d.opset >= 13)
        lengths = self.reduced("ReduceSum", self.cast(self.mask), 1)
        last = self.cast(d.add("Sub", lengths, self.number(1)), np.int64)
        return d.add("GatherND", x, last, batch_dims=1)

    def pooled(self, x):
        d = self.d
        if d.chance(_NEAR_MISS):
            x = d.add(d.choose("Add", "Max", "Mul"), x, d.choose(self.column(), x))
            return self.reduced("ReduceSum", x, d.choose(0, 1, 1), 0)
        match d.choose("mean", "mean", "max", "matmul", "zeroed"):
            case "mean":
                total = self.reduced("ReduceSum", d.add("Mul", x, self.column()), 1, 0)
                count = self.reduced("ReduceSum", self.column(), 1, 0)
                return d.add("Div", total, d.add("Max", count, self.number(0.1)))
            case "max":
                # ORT's maximum may pass over a NaN.
                need(x.always(np.isfinite))
                x = d.add("Where", self.column(np.bool_), x, self.number(-9))
                return self.reduced("ReduceMax", x, 1, 0)
            case "matmul":
                return d.add("MatMul", self.cast(self.unsqueezed(self.layer_mask(), 1)), x)
        return d.add("Mul", x, self.column())

    def build(self):
        d, x = self.d, self.states()
        for _ in range(d.choose(1, 1, 2)):
            x = d.add("Add", x, self.attention(x))
            for _ in range(d.choose(0, 1, 2)):
                x = self.across_tokens(x) if d.chance(1.5 * _NEAR_MISS) else self.by_token(x)
        x = self.linear(x) if d.chance(0.5) else x
        for _ in range(d.choose(1, 1, 2)):
            read = d.choose(*[self.some_tokens] * 4, *[self.pooled] * 3, self.by_token)
            d.open.append(self.anything(x) if d.chance(_NEAR_MISS) else read(x))


class _EncoderDraft(Draft):
    #: With so many nodes, the usual share would leave few graphs whose padding can be skipped.
    exposed_share = 0.003


def generate_encoder(seed, opset):
    draft = _EncoderDraft(seed, opset)
    while True:
        with contextlib.suppress(RejectedError):
            encoder = _Encoder(draft)
            encoder.build()
            return replace(draft.case(), masks=tuple(encoder.masks))
        draft.nodes, draft.open = [], []
