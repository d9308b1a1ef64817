"""Time the recipes of examples/hugging_face.py end to end, and the stalls before they answer.

examples:
  python -m benchmarks.torch_recipes speed
  python -m benchmarks.torch_recipes stalls --recipes encode generate
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

import torch
import transformers

from examples import hugging_face as recipes
from omep.analysis.timing import format_time, race
from omep.native.cpu import describe_host
from omep.report import format_table

NEW_TOKENS = {"min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False}
QUESTION = "How does a compiler turn a program into machine code, and why does that take time?"
TEXTS = [" ".join(QUESTION.split()[: 6 + index]) for index in range(8)]


def generate(backend):
    """Like the others, it returns the recipe's warm-up and one request."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(recipes.CHAT)
    model = transformers.AutoModelForCausalLM.from_pretrained(recipes.CHAT)
    messages = [{"role": "user", "content": QUESTION}]

    def request():
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        return tokenizer.decode(model.generate(**prompt, **NEW_TOKENS)[0])

    return lambda: recipes.compile_generator(model, backend), request


def encode(backend):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(recipes.EMBEDDER, device="cpu")
    return lambda: recipes.compile_embedder(model, backend), lambda: model.encode(TEXTS)


def rank(backend):
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(recipes.RANKER, device="cpu")
    return lambda: recipes.compile_ranker(model, backend), lambda: model.rank(QUESTION, TEXTS)


def whisper(backend):
    processor = transformers.WhisperProcessor.from_pretrained(recipes.WHISPER)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(recipes.WHISPER)
    tone = torch.arange(10 * recipes.SAMPLE_RATE).mul(0.1).sin().numpy()

    def request():
        features = processor(tone, sampling_rate=recipes.SAMPLE_RATE, return_tensors="pt")
        return model.generate(features["input_features"], language="en", **NEW_TOKENS)

    return lambda: recipes.compile_whisper(model, backend, language="en"), request


RECIPES = {recipe.__name__: recipe for recipe in (generate, encode, rank, whisper)}


def speed(name, arguments):
    requests = {}
    torch._dynamo.reset()
    for backend in ["eager", *arguments.backends]:
        warm_up, requests[backend] = RECIPES[name](backend)
        if backend != "eager":
            warm_up()
    with torch.compiler.set_stance("fail_on_recompile"):
        timings = race(requests, arguments.seconds)
    rows = [
        (backend, format_time(timing.seconds), str(timings["omep"].speedup_over(timing)))
        for backend, timing in timings.items()
    ]
    return format_table((name, "time", "omep's speed-up"), rows)


def stalls(name, arguments):
    """Each warm-up in a new process: with empty caches, then with what that process left."""
    rows = []
    for backend in arguments.backends:
        with tempfile.TemporaryDirectory() as folder:
            # Inductor keeps its precompiled headers in TMPDIR.
            caches = ("TORCHINDUCTOR_CACHE_DIR", "TORCHONNXMLIR_CACHE_DIR", "TMPDIR")
            environment = os.environ | dict.fromkeys(caches, folder)
            command = [sys.executable, "-m", __spec__.name, "--warm-up", name, backend]
            command += ["--threads", str(arguments.threads)]
            runs = [json.loads(subprocess.check_output(command, env=environment)) for _ in range(2)]
        rows.append((backend, *(f"{wall:.1f} s ({cpu:.1f} s of CPU)" for wall, cpu in runs)))
    return format_table((f"{name}'s warm-up", "cold", "warm"), rows)


def time_warm_up(name, backend):
    """Prints the seconds on the clock, and those of CPU, the compilers' processes included."""
    warm_up, request = RECIPES[name](backend)
    start, cpu = time.perf_counter(), sum(os.times()[:4])
    warm_up()
    print(json.dumps([time.perf_counter() - start, sum(os.times()[:4]) - cpu]))
    with torch.compiler.set_stance("fail_on_recompile"):
        request()


def main():
    tasks = {"speed": speed, "stalls": stalls}
    parser = argparse.ArgumentParser(
        "python -m benchmarks.torch_recipes",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("task", nargs="?", choices=tasks, default="speed")
    add("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    add("--peers", nargs="*", default=["inductor"], help="back ends to run beside omep")
    add("--threads", type=int, default=torch.get_num_threads())
    add("--seconds", type=float, default=5, help="for each back end in each table")
    add("--warm-up", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    arguments.backends = [*arguments.peers, "omep"]
    torch.set_num_threads(arguments.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if arguments.warm_up:
        time_warm_up(*arguments.warm_up)
        return
    print(f"{describe_host()}, {arguments.threads} threads, torch {torch.__version__}\n")
    for name in arguments.recipes:
        print(tasks[arguments.task](name, arguments) + "\n")


if __name__ == "__main__":
    main()
