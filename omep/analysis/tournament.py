"""``omep tune``: each candidate races the best so far, with ORT beside them as the measure."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from omep.analysis.baseline import Baseline
from omep.analysis.models import Model, one_line
from omep.analysis.timing import Speedup, race
from omep.compilers.select import select_compiler
from omep.errors import CompilerNotFoundError, OmepWarning
from omep.graph.model import Array
from omep.native.cache import open_cache
from omep.options import Options, format_options
from omep.planning import tuning

ORT = "ONNX Runtime"
#: A candidate must be this much faster, in three rounds of four, to displace a simpler one.
_MARGIN = 1.02


@dataclass(frozen=True)
class Result:
    candidate: str
    seconds: float | None = None
    #: Over ORT.
    speedup: Speedup | None = None
    #: Why the candidate did not race, or did not win.
    remark: str = ""


@dataclass(frozen=True)
class _Entrant:
    options: Options
    session: Any


class Tournament:
    def __init__(
        self,
        model: Model,
        reference: Any,
        feeds: Mapping[str, Array],
        baseline: Baseline,
        seconds: float,
        announce: Callable[[str], None],
    ) -> None:
        self._model, self._feeds = model, feeds
        self._baseline, self._seconds, self._announce = baseline, seconds, announce
        self._run_ort = functools.partial(reference.run, None, feeds)
        self._graphs: set[str] = set()
        self._seen: set[object] = set()
        self._best: _Entrant | None = None
        self._beats_ort = False
        self.results: dict[str, Result] = {}

    def run(self, options: Options) -> str:
        """Store the winner, and return its name."""
        embedded = replace(
            options,
            compiler="embedded",
            compiler_path=None,
            compiler_image=None,
            compile_options=None,
            kernels="auto",
        )
        for placement in ("auto", "all"):
            self._challenge(replace(embedded, placement=placement))
        for candidate in self._kernel_variants():
            self._challenge(candidate)
        onnx_mlir = replace(options, compiler="onnx-mlir", placement="all")
        try:
            select_compiler(onnx_mlir)
        except CompilerNotFoundError:
            if options.compiler == "onnx-mlir" or options.compiler_path or options.compiler_image:
                raise
        else:
            self._challenge(onnx_mlir)
        winner = self._best.options if self._best and self._beats_ort else None
        cache = open_cache(options.cache_dir)
        for graph_key in self._graphs:
            tuning.store_winner(cache, graph_key, winner or embedded, ort_won=winner is None)
        return tuning.describe(winner) if winner else ORT

    def _kernel_variants(self) -> Iterator[Options]:
        """One choice at a time, each on top of the best so far."""
        if self._best is None:
            return
        for name, values in select_compiler(self._best.options).choices().items():
            for value in values[1:]:
                choices = dict(self._best.options.kernel_choices) | {name: value}
                yield replace(self._best.options, kernel_choices=tuple(sorted(choices.items())))

    def _challenge(self, options: Options) -> None:
        name = tuning.describe(options)
        self._announce(f"trying {name}")
        entrant = self._enter(options)
        if isinstance(entrant, str):
            self.results[name] = Result(name, remark=entrant)
            return
        runs = {ORT: self._run_ort, name: functools.partial(entrant.session.run, None, self._feeds)}
        if self._best:
            runs["best"] = functools.partial(self._best.session.run, None, self._feeds)
        timings = race(runs, self._seconds, pause=self._model.threads != 1)
        speedup = timings[name].speedup_over(timings[ORT])
        self.results.setdefault(ORT, Result(ORT, timings[ORT].seconds))
        self.results[name] = Result(name, timings[name].seconds, speedup)
        if self._best is None or self._displaces(name, timings[name].speedup_over(timings["best"])):
            self._best, self._beats_ort = entrant, speedup.ratio > 1
            if not self._beats_ort:
                self._remark(name, "it is no faster than ONNX Runtime")

    def _displaces(self, name: str, lead: Speedup) -> bool:
        """Whether the candidate's lead over the best is enough. The loser's result says why."""
        assert self._best is not None
        best = tuning.describe(self._best.options)
        if lead.low > _MARGIN:
            self._remark(best, f"side by side, {name} ran at {lead} its speed")
            return True
        rule = f"; it needs {_MARGIN:.2f}× in three rounds of four" if lead.ratio > 1 else ""
        self._remark(name, f"side by side, it ran at {lead} the speed of {best}{rule}")
        return False

    def _remark(self, name: str, remark: str) -> None:
        self.results[name] = replace(self.results[name], remark=remark)

    def _enter(self, options: Options) -> _Entrant | str:
        """The candidate's session, or why it is out."""
        quiet = warnings.catch_warnings(action="ignore", category=OmepWarning)
        with quiet, tuning.trial(options.kernel_choices) as trial:
            # Empty text keeps the environment's options out of the candidate.
            cleared = dict.fromkeys(tuning.TUNED_OPTIONS, "")
            session = self._model.on_omep(cleared | format_options(options) | {"verify": 0})
        self._graphs |= trial.graphs
        report = session.report()
        placed = options.compiler, options.kernel_choices, tuple(r.nodes for r in report.regions)
        if not report.regions:
            return "it compiles nothing"
        if placed in self._seen:
            return "it compiles the same nodes as an earlier candidate"
        self._seen.add(placed)
        try:
            outputs = session.run(None, self._feeds)
        except Exception as failure:  # ONNX Runtime's errors have no common base.
            return f"it fails: {one_line(failure)}"
        if difference := self._baseline.judge(outputs).difference:
            return f"its answers differ from ORT's: {difference}"
        return _Entrant(options, session)
