"""A language model in a folder of onnxruntime-genai, run as a program would run it."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

import omep
from omep.analysis.model_files import GenaiConfig, diagnose
from omep.analysis.models import one_line
from omep.errors import InputError
from omep.graph.model import Array
from omep.options import PROVIDER_NAME
from omep.report import Report

#: Generation is timed over this many tokens after the prompt, again and again.
NEW_TOKENS = 32


def _import_genai() -> Any:
    try:
        import onnxruntime_genai
    except ImportError as error:
        words = "a folder of onnxruntime-genai needs that package: pip install onnxruntime-genai"
        raise InputError(words) from error
    onnxruntime_genai.disable_telemetry_events()
    return onnxruntime_genai


def longest_prompt(config: GenaiConfig) -> int:
    return config.context_length - NEW_TOKENS - 1


def made_up_prompt(config: GenaiConfig, length: int) -> Array:
    if length > (most := longest_prompt(config)):
        raise InputError(f"the model has room for a prompt of {most} tokens, not {length}")
    return np.random.default_rng(0).integers(0, config.vocab_size, length, np.int32)


class LanguageModel:
    """On omep with these options, or on stock ORT if they are ``None``."""

    def __init__(
        self, config: GenaiConfig, threads: int, options: Mapping[str, Any] | None
    ) -> None:
        self._genai, self._config = _import_genai(), config
        with self._as_input_error():
            settings = self._genai.Config(str(config.path.parent))
            settings.clear_providers()
            session = {"log_severity_level": 4} | (
                {"intra_op_num_threads": threads} if threads else {}
            )
            settings.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
            if options is not None:
                omep.enable()
                settings.append_provider(PROVIDER_NAME)
                for name, value in options.items():
                    settings.set_provider_option(PROVIDER_NAME, name, str(value))
            self._model = self._genai.Model(settings)

    def report(self) -> Report:
        return omep.report_of(self._model)

    def encode(self, text: str) -> Array:
        return np.asarray(self._genai.Tokenizer(self._model).encode(text), np.int32)

    def prompt_run(self, prompt: Array) -> Callable[[], None]:
        """A function that goes from an empty cache to the first new token."""
        generator = self._generator(len(prompt))

        def run() -> None:
            generator.rewind_to(0)
            generator.append_tokens(prompt)
            generator.generate_next_token()

        return run

    def token_run(self, prompt: Array) -> Callable[[], None]:
        """A function that generates one token. Now and then it goes back to the prompt's end."""
        generator = self._generator(len(prompt))
        generator.append_tokens(prompt)
        generator.generate_next_token()

        def run() -> None:
            if generator.token_count() >= len(prompt) + NEW_TOKENS:
                generator.rewind_to(len(prompt) - 1)
                generator.append_tokens(prompt[-1:])
            generator.generate_next_token()

        return run

    def logits(self, tokens: Array, prompt_length: int) -> Array:
        """The rows of logits from a prompt, and then from each later token by itself."""
        rows = []
        with self._as_input_error():
            generator = self._generator(len(tokens))
            for part in np.split(tokens, range(prompt_length, len(tokens))):
                generator.append_tokens(part)
                rows.append(generator.get_output(self._config.logits)[0].copy())
        return np.concatenate(rows)

    def _generator(self, prompt_length: int) -> Any:
        length = min(prompt_length + NEW_TOKENS + 1, self._config.context_length)
        settings = self._genai.GeneratorParams(self._model)
        # Greedy, and with no early end.
        settings.set_search_options(
            max_length=length, min_length=length, do_sample=False, num_beams=1
        )
        return self._genai.Generator(self._model, settings)

    @contextlib.contextmanager
    def _as_input_error(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            words = f"onnxruntime-genai cannot run {self._config.path.parent}: {one_line(error)}"
            raise InputError(diagnose(self._config.decoder) or words) from error
