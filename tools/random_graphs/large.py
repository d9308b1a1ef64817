"""Drafts at the sizes of real models, with the one feed that is timed."""

import math
from dataclasses import dataclass, replace

import numpy as np

from tools.random_graphs.case import Value
from tools.random_graphs.draft import FEEDS, OTHER, USUAL, Draft, need

#: Features, channels, classes and coordinates; and batches, lengths and counts of rows.
_STATIC = (1, 2, 3, 4, 6, 8, 10, 16, 24, 32, 48, 64, 64, 80, 96, 128, 128, 256, 384, 512, 768, 1000)
_DYNAMIC = (1, 5, 7, 12, 14, 20, 28, 50, 56, 77, 100, 112, 197, 300, 500, 1500, 4000, 8400, 20_000)
#: A step's ``most`` is this much larger here.
_GROWTH = {2: 8, 3: 12, 5: 200, 24: 128, 33: 256, 49: 512, 70: 1500, 130: 1500}
_MOST_MULTIPLICATIONS = 3e8


@dataclass(frozen=True)
class _LargeValue(Value):
    """Only the usual feed is run, so a size counts as dynamic by its number."""

    @property
    def sizes(self):
        return [_size(number) for number in self.arrays[USUAL].shape]


def _size(number):
    size = np.full(len(FEEDS), number)
    size[OTHER] += number in _DYNAMIC[1:]
    return size


class LargeDraft(Draft):
    feeds = (USUAL,)
    value_type = _LargeValue
    most_elements = 2_000_000

    def size(self, *, most=130, dynamic=0.5):
        return self._size_within(_GROWTH.get(most, 12 * most), dynamic)

    def _size_within(self, most, dynamic):
        options = _DYNAMIC if self.chance(dynamic) else _STATIC
        return _size(self.choose(*(size for size in options if size <= max(most, 1))))

    def width(self, *small):
        return int(self.size(most=33, dynamic=0)[USUAL])

    def shape(self, rank):
        """From a thousand elements to a million. Outer axes are dynamic more often."""
        sizes, left = [], 10 ** self.random.uniform(3, 6)
        for axis in reversed(range(rank)):
            sizes.insert(0, self._size_within(left, 0.15 if axis == rank - 1 else 0.5))
            left /= sizes[0][USUAL]
        if rank:
            grown = self.random.randrange(max(rank - 1, 1))
            most = max(left * sizes[grown][USUAL], 1)
            options = _DYNAMIC if self.chance(0.6) else _STATIC
            sizes[grown] = _size(max(size for size in options if size <= most))
        return sizes

    def keep(self, arrays, **facts):
        value = super().keep(arrays, **facts)
        # A batch of 1 is usually a dynamic size.
        if value.declared[:1] == (1,) and not value.is_constant and self.chance(0.5):
            value = self.values[value.name] = replace(value, declared=(None, *value.declared[1:]))
        return value

    def run(self, node, given):
        arrays = [self.values[name].arrays[USUAL] for name in node.input if name]
        if len(arrays) > 1 and arrays[0].ndim:
            first, second = arrays[:2]
            # Checked beforehand, for ORT would take long or run out of memory.
            if node.op_type.startswith("Conv"):
                work = first.size * second.size / first.shape[1]
            elif "MatMul" in node.op_type or node.op_type in ("Gemm", "LSTM", "GRU", "Attention"):
                work = first.size * math.prod(second.shape[-2:]) / max(first.shape[-1], 1)
            elif node.op_type.startswith("Gather"):
                work = 0 if first.size == 0 else 30 * first.size * second.size / max(first.shape)
            else:
                work = first.size * second.size * (node.op_type == "Einsum")
            need(work <= _MOST_MULTIPLICATIONS)
        return super().run(node, given)
