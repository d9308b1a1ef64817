"""ONNX Runtime's answers for a whole model, against which `bench` and `tune` check omep's."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omep.analysis.model_files import read_model
from omep.comparison.measures import differs_between_runs, disagreement, relative_error
from omep.comparison.rounding import Referee
from omep.graph.model import Array


@dataclass(frozen=True)
class Verdict:
    #: The largest difference over the largest value; ``None`` for a random model.
    error: float | None
    #: How the answers are wrong, if they are.
    difference: str | None


class Baseline:
    def __init__(
        self,
        path: Path,
        reference: Any,
        feeds: Mapping[str, Array],
        precision: str,
        tolerance: float | None = None,
    ) -> None:
        """``reference`` is ORT's session. A ``tolerance`` takes the place of the usual rules."""
        self._path, self._feeds = path, feeds
        self._precision, self._tolerance = precision, tolerance
        self._expected = reference.run(None, feeds)
        self.is_random = differs_between_runs(reference.run(None, feeds), self._expected)

    def judge(self, outputs: Sequence[Any]) -> Verdict:
        if self.is_random:
            return Verdict(None, None)
        error = relative_error(outputs, self._expected)
        if self._tolerance:
            past = f"the error is past the tolerance of {self._tolerance:g}"
            return Verdict(error, past if error > self._tolerance else None)
        # Most answers pass the strictest rule, and then the model need not be read.
        difference = disagreement(outputs, self._expected)
        return Verdict(
            error, difference and self._referee.disagreement(outputs, self._expected, self._feeds)
        )

    @functools.cached_property
    def _referee(self) -> Referee:
        return Referee(read_model(self._path), self._precision, self._path.parent)
