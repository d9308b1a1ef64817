"""From a seed to a case, and from a case to smaller ones."""

import contextlib
from dataclasses import replace

from tools.random_graphs import layers, operators, patterns, shapes, transformers
from tools.random_graphs.draft import Draft, RejectedError

_STEPS = operators.STEPS | shapes.STEPS | patterns.STEPS | layers.STEPS | transformers.STEPS


def any_step(draft):
    (step,) = draft.random.choices(list(_STEPS), list(_STEPS.values()))
    return step(draft)


def generate(seed, opset, kind=Draft):
    draft = kind(seed, opset)
    left = draft.random.randint(1, 5)
    while left:
        with contextlib.suppress(RejectedError):
            draft.open.append(any_step(draft))
            left -= 1
    return draft.case()


def _smaller(case):
    if len(case.feeds) > 1:
        yield from (replace(case, feeds=(feed,)) for feed in case.feeds)
    for node in case.nodes:
        if case.outputs != (node.output[0],):
            yield case.with_outputs(node.output[:1])
    if len(case.outputs) > 1:
        for name in case.outputs:
            yield case.with_outputs([other for other in case.outputs if other != name])
    for node in reversed(case.nodes):
        arrays = [case.values[name].arrays[feed] for name in node.output for feed in case.feeds]
        if set(node.output).isdisjoint(case.outputs) and all(a is not None for a in arrays):
            # Its results become inputs.
            rest = tuple(other for other in case.nodes if other is not node)
            yield replace(case, nodes=rest).with_outputs(case.outputs)


def shrink(case, fails):
    """A case that still fails, with as few feeds, nodes and outputs as can be found."""
    while smaller := next(filter(fails, _smaller(case)), None):
        case = smaller
    return case
