"""ONNX Runtime's answers for a whole model, against which `bench` and `tune` check omep's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omep.analysis.generation import LanguageModel, longest_prompt, made_up_prompt
from omep.analysis.inputs import InputRequest, choose_feeds
from omep.analysis.model_files import GenaiConfig, read_model
from omep.analysis.models import Model
from omep.comparison.measures import (
    differs_between_runs,
    disagreement,
    relative_error,
    top1_agreement,
    with_padded_rows,
    worst_cosine,
)
from omep.comparison.rounding import Referee
from omep.graph.model import Array

#: A language model is checked on a prompt of so many tokens, and then on so many single ones.
_PROMPT, _STEPS = 24, 8


@dataclass(frozen=True)
class Verdict:
    #: The largest difference over the largest value; ``None`` for a random model.
    error: float | None
    #: How the answers are wrong, if they are.
    difference: str | None
    cosine: float | None = None
    top1_agreement: float | None = None


def _verdict(
    actual: Sequence[Any],
    expected: Sequence[Any],
    tolerance: float | None,
    ask_referee: Callable[[], str | None],
) -> Verdict:
    """A ``tolerance`` takes the place of the usual rules."""
    error = relative_error(actual, expected)
    if tolerance:
        difference = (
            f"the error is past the tolerance of {tolerance:g}" if error > tolerance else None
        )
    else:
        # Most answers pass the strictest rule, and then the model need not be read.
        difference = disagreement(actual, expected) and ask_referee()
    return Verdict(
        error, difference, worst_cosine(actual, expected), top1_agreement(actual, expected)
    )


def _referee_of(path: Path, precision: str) -> Referee:
    return Referee(read_model(path), precision, path.parent)


class Baseline:
    def __init__(
        self,
        path: Path,
        reference: Any,
        feeds: Mapping[str, Array],
        precision: str,
        tolerance: float | None = None,
    ) -> None:
        """``reference`` is ORT's session."""
        self._feeds, self._tolerance = feeds, tolerance
        self._referee = functools.cache(lambda: _referee_of(path, precision))
        self._expected = reference.run(None, feeds)
        self.is_random = differs_between_runs(reference.run(None, feeds), self._expected)

    def judge(self, outputs: Sequence[Any], padding: str = "exact") -> Verdict:
        if padding == "skip":
            outputs = with_padded_rows(outputs, self._expected)

        def ask_referee() -> str | None:
            return self._referee().disagreement(outputs, self._expected, self._feeds)

        if self.is_random:
            return Verdict(None, None)
        return _verdict(outputs, self._expected, self._tolerance, ask_referee)


def judge_language_model(
    config: GenaiConfig,
    ours: LanguageModel,
    reference: LanguageModel,
    precision: str,
    tolerance: float | None,
) -> Verdict:
    """By the logits that onnxruntime-genai gets, so that its shared cache is checked too."""
    tokens = made_up_prompt(config, min(_PROMPT + _STEPS, longest_prompt(config)))
    actual, expected = (
        model.logits(tokens, min(_PROMPT, len(tokens))) for model in (ours, reference)
    )

    def ask_referee() -> str | None:
        # The decoder takes all the tokens at once. One that gives only its last logits is judged
        # on those.
        rows = len(tokens) if len(expected) == len(tokens) else 1
        session = Model(config.decoder, threads=1).on_ort()
        names = {one.name for one in session.get_inputs()} & {
            config.input_ids,
            config.attention_mask,
        }
        feeds = choose_feeds(session, InputRequest(shapes=dict.fromkeys(names, (1, len(tokens)))))
        feeds[config.input_ids][0] = tokens
        position = [one.name for one in session.get_outputs()].index(config.logits)
        referee = _referee_of(config.decoder, precision)
        nudged = ([answer[position][0, -rows:]] for answer in referee.nudged_answers(feeds))
        return disagreement([actual[-rows:]], [expected[-rows:]], referee.tolerance, nudged)

    return _verdict([actual], [expected], tolerance, ask_referee)
