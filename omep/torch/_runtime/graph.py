"""One AOT graph, compiled: its segments, and the Python that calls them and torch in turn."""

from __future__ import annotations

import time
import warnings
from collections import Counter
from collections.abc import Collection
from typing import Any

from torch import fx

from omep.errors import OmepWarning
from omep.torch import config
from omep.torch._export.program import GraphProgram, run_segment
from omep.torch._export.support import EMPTY_TENSOR
from omep.torch._metrics import GraphFacts, count_call, watchers
from omep.torch._runtime.runner import SegmentRunner
from omep.torch._settings import Settings

#: By a word of the reason for a fallback, what the user can do about it.
_CURES = {
    "is left to torch": "Convert the model and its inputs to float32, bfloat16 or float16.",
    "device": "Move the model and its inputs to the CPU.",
    "not dense": "Convert its sparse and nested tensors to dense ones.",
    "in place": "Use operators that return their result.",
}
_USUAL_CURE = "Compile only the parts of the model that do not use this operator."
#: A lone operator between two graph breaks is not worth a warning.
_FEWEST_FALLBACKS = 2
_warned_of: set[str] = set()


class CompiledGraph:
    def __init__(
        self,
        program: GraphProgram,
        source: str,
        kind: str,
        settings: Settings,
        weights: Collection[int] = (),
    ) -> None:
        """``weights`` are the positions of the inputs that ``freeze`` applies to."""
        # AOT autograd then passes one list, which the call empties so that saved tensors die early.
        self._boxed_call = True
        self.facts = GraphFacts(
            program.key,
            kind,
            source,
            settings.options.cache_dir,
            len(program.segments),
            program.fallbacks,
        )
        self._missed = source == "export"
        _publish(program, f"{kind}_{program.key[:12]}", settings)
        _warn_if_mostly_in_torch(program)
        frozen = set(weights) if settings.freeze else set()
        runners = [
            SegmentRunner(segment, settings, self.facts, frozen).as_function()
            for segment in program.segments
        ]
        driver = program.driver.to_graph()
        for node in driver.nodes:
            if node.target is run_segment:
                node.target, node.args = runners[node.args[0]], node.args[1:]
        driver.set_codegen(fx.graph._BoxedCodeGen())
        self._run = fx.GraphModule(program.attributes, driver).forward

    def __call__(self, args: list[Any]) -> Any:
        if not (watchers or config.enable_explain or self._missed):
            return self._run(args)
        hit, self._missed = not self._missed, False
        # A first call makes the sessions, and that counts as compiling.
        start = time.perf_counter() - self.facts.compile_seconds
        results = self._run(args)
        count_call(self.facts, time.perf_counter() - self.facts.compile_seconds - start, hit)
        return results


def _publish(program: GraphProgram, name: str, settings: Settings) -> None:
    folder = settings.options.dump_dir
    for index, model in enumerate(segment.model for segment in program.segments):
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{name}_{index}.onnx").write_bytes(model.content)
        if settings.on_model:
            settings.on_model(f"{name}_{index}", model.content, model.rewrites)


def _warn_if_mostly_in_torch(program: GraphProgram) -> None:
    """Warn once for each cause."""
    count = program.fallbacks.total()
    if count < _FEWEST_FALLBACKS or 2 * count <= program.operators:
        return
    reasons = Counter[str]()
    for (_, reason), times in program.fallbacks.items():
        reasons[reason] += times
    ((cause, _),) = reasons.most_common(1)
    if cause in _warned_of or cause == EMPTY_TENSOR:
        return
    _warned_of.add(cause)
    example = next(name for (name, why), _ in program.fallbacks.most_common() if why == cause)
    cure = next((cure for word, cure in _CURES.items() if word in cause), _USUAL_CURE)
    warnings.warn(
        f"omep leaves {count} of a graph's {program.operators} operators to torch, so it will gain "
        f"little. For {example}, {cause}. {cure} omep.torch.explain_context() lists them all.",
        OmepWarning,
        stacklevel=1,
    )
