"""A language model's row: its speed and loss through onnxruntime-genai, and llama.cpp's speed."""

import json
import subprocess
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from omep.analysis.generation import NEW_TOKENS, LanguageModel, made_up_prompt
from omep.analysis.models import locate
from omep.analysis.timing import Timing, race
from omep.errors import OmepError

#: omep's loss must be within this share of ORT's. Logits are too chaotic to compare.
LOSS_TOLERANCE = 0.01
#: llama-bench is a process of its own, so it takes its turn between races of the others.
_LLAMA_TURNS = 3


@dataclass(frozen=True)
class LlamaBench:
    program: Path
    gguf: Path

    def seconds(self, row, threads):
        """For the row's prompt, or for one token after it."""
        sizes = ["-p", row.prompt_tokens, "-n", 0]
        if row.generates:
            sizes = ["-p", 0, "-n", NEW_TOKENS, "-d", row.prompt_tokens]
        command = [self.program, "-m", self.gguf, "-t", threads, "-r", 3, "-ngl", 0, "-o", "json"]
        done = subprocess.run(list(map(str, command + sizes)), capture_output=True, text=True)
        if done.returncode:
            raise OmepError(f"llama-bench failed: {done.stderr.strip()[-400:]}")
        (result,) = json.loads(done.stdout)
        if "Q4_0" not in result["model_type"]:
            raise OmepError(f"{self.gguf} holds {result['model_type']}, not Q4_0")
        return float(np.median(result["samples_ns"])) * 1e-9 / (NEW_TOKENS if row.generates else 1)


def open_language_model(engine, folder, setup):
    options = None if engine == "ort" else {"on_error": "raise", **setup.options}
    return LanguageModel(locate(str(folder)), setup.threads, options)


def work_of(row, model, folder):
    prompt = made_up_prompt(locate(str(folder)), row.prompt_tokens)
    return model.token_run(prompt) if row.generates else model.prompt_run(prompt)


def mean_loss(logits, tokens):
    """The cross-entropy of each next token, in nats."""
    logits = logits[:-1] - logits[:-1].max(axis=1, keepdims=True)
    totals = np.log(np.exp(logits).sum(axis=1, dtype=np.float64))
    return float(np.mean(totals - logits[np.arange(len(logits)), tokens[1:]]))


def _loss(row, model):
    """Through the kernels that the row times: a token at a time, or all as one prompt."""
    tokens = model.encode(Path(__file__).with_name("text.txt").read_text(encoding="utf-8"))
    return mean_loss(model.logits(tokens, 1 if row.generates else len(tokens)), tokens)


def _race_with_llama(runs, row, threads, seconds, llama):
    rounds = dict.fromkeys((*runs, "llama.cpp"), ())
    for _ in range(_LLAMA_TURNS):
        for name, timing in race(runs, seconds / _LLAMA_TURNS, pause=threads > 1).items():
            rounds[name] += (timing.seconds,)
        rounds["llama.cpp"] += (llama.seconds(row, threads),)
    return {name: Timing(times) for name, times in rounds.items()}


def measure_generation(row, folder, setup, engine_names, seconds, llama=None):
    models = {name: open_language_model(name, folder, setup) for name in engine_names}
    losses = {name: _loss(row, model) for name, model in models.items()}
    runs = {name: work_of(row, model, folder) for name, model in models.items()}
    if llama:
        timings = _race_with_llama(runs, row, setup.threads, seconds, llama)
    else:
        timings = race(runs, seconds, pause=setup.threads > 1)
    results = {}
    for name, timing in timings.items():
        speedup = asdict(timing.speedup_over(timings["ort"]))
        results[name] = {"seconds": timing.seconds, "speedup": speedup, "right": True}
        if name in losses:
            error = abs(losses[name] / losses["ort"] - 1)
            results[name] |= {
                "loss": losses[name],
                "error": error,
                "right": error <= LOSS_TOLERANCE,
            }
    if "omep" in models:
        report = models["omep"].report()
        results["omep"]["placement"] = " ".join([report.summary(), *report.notes])
    return results
