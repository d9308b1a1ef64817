"""Time PyTorch's back ends side by side, for inference and training, and check their answers.

examples:
  python -m benchmarks.torch_backends inference
  python -m benchmarks.torch_backends training --backends omep ort ort+
  python -m benchmarks.torch_backends first-call overhead
"""

import argparse
import copy
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import torch._inductor.config
from torch import nn

from omep.analysis.timing import format_time, race
from omep.native.cpu import describe_host
from omep.report import format_table

MODELS = {
    "distilbert": ("AutoModel", "distilbert/distilbert-base-uncased", 64),
    "distilgpt2": ("AutoModelForCausalLM", "distilbert/distilgpt2", 128),
    "resnet50": ("AutoModelForImageClassification", "microsoft/resnet-50", 224),
}
DEFAULT_BACKENDS = {
    "inference": ["inductor", "inductor-freeze", "ort", "omep", "omep-freeze"],
    "training": ["inductor", "ort", "omep"],
    "overhead": ["inductor", "omep"],
    "first-call": ["inductor", "omep"],
}
#: Besides eager mode, what a back end is compared with.
PEERS = {"omep": "inductor", "omep-freeze": "inductor-freeze"}


class SmallTransformer(nn.Module):
    """A causal language model: four layers of width 256, and 1000 tokens."""

    def __init__(self, width=256, layers=4, tokens=1000, length=64):
        super().__init__()
        self.words = nn.Embedding(tokens, width)
        self.places = nn.Parameter(torch.randn(length, width))
        layer = nn.TransformerEncoderLayer(
            width, 4, 4 * width, dropout=0.0, activation="gelu", batch_first=True, norm_first=True
        )
        self.layers = nn.ModuleList(copy.deepcopy(layer) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, tokens))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(length))

    def forward(self, ids, targets):
        hidden = self.words(ids) + self.places
        for layer in self.layers:
            hidden = layer(hidden, self.mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), targets.flatten())


def compile_for(backend, model):
    """``NAME-freeze`` packs the weights; other names are ``create_compiled_model``'s."""
    if backend == "inductor-freeze":
        torch._inductor.config.freezing = True
        return torch.compile(model, options={"freezing": True})
    if backend in ("omep", "omep-freeze"):
        return torch.compile(model, backend="omep", options={"freeze": backend != "omep"})
    if backend == "inductor":
        return torch.compile(model)
    from omep.torch import create_compiled_model

    return create_compiled_model(model, backend)


def load(name):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    kind, repository, length = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(repository).eval()
    seeded = torch.Generator().manual_seed(0)
    if model.main_input_name == "pixel_values":
        return model, {"pixel_values": torch.randn(1, 3, length, length, generator=seeded)}
    ids = torch.randint(1000, 20000, (1, length), generator=seeded)
    return model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def compare(title, make_call, backends, seconds):
    """Print one table, and return each back end's time. A call returns the tensor to check."""
    from omep.torch import explain_context

    torch._dynamo.reset()
    calls, answers, runners = {}, {}, {}
    for backend in ["eager", *backends]:
        with torch._inductor.config.patch(freezing=False), explain_context() as metrics:
            calls[backend] = make_call(backend)
            answers[backend] = calls[backend]().detach().clone()
        runners[backend] = sorted(
            {by for graph in metrics.data["graphs"] for by in graph["run_by"]}
        )
    timings = race(calls, seconds)
    rows = []
    for backend, timing in timings.items():
        error = (answers[backend] - answers["eager"]).abs().max() / answers["eager"].abs().max()
        if not error <= 1e-4:
            sys.exit(f"{title}: {backend} is wrong by {error:.1e} of the largest value")
        peer = PEERS.get(backend)
        rows.append(
            (
                backend,
                format_time(timing.seconds),
                str(timing.speedup_over(timings["eager"])),
                f"{timing.speedup_over(timings[peer])} {peer}" if peer in timings else "",
                f"{error:.0e}",
                ", ".join(runners[backend]),
            )
        )
    print(format_table((title, "time", "over eager", "over peer", "error", "run by"), rows) + "\n")
    return timings


def inference(backends, arguments):
    results = []
    for name in arguments.models:
        model, inputs = load(name)

        def make_call(backend, model=model, inputs=inputs):
            compiled = compile_for(backend, model)
            return lambda: compiled(**inputs)[0]

        with torch.no_grad():
            results.append(compare(name, make_call, backends, arguments.seconds))
    for backend in backends:
        peers = [peer for peer in ("eager", PEERS.get(backend)) if peer in results[0]]
        ratios = {p: [r[backend].speedup_over(r[p]).ratio for r in results] for p in peers}
        means = [f"{statistics.geometric_mean(ratios[peer]):.2f}× {peer}" for peer in peers]
        print(f"geometric mean, {backend}: {', '.join(means)}")
    print()


def training(backends, arguments):
    torch.manual_seed(0)
    original = SmallTransformer()
    ids, targets = torch.randint(1000, (2, 8, 64))

    def make_call(backend):
        model = copy.deepcopy(original)
        compiled = compile_for(backend, model)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

        def step():
            optimizer.zero_grad()
            compiled(ids, targets).backward()
            optimizer.step()
            return model.places.grad

        return step

    compare("training step, 8×64", make_call, backends, arguments.seconds)


def overhead(backends, arguments):
    left, right = torch.randn(2, 8).unbind()

    def tiny(left, right):
        return (left + right).relu() + 1

    def make_call(backend):
        compiled = compile_for(backend, tiny)
        return lambda: compiled(left, right)

    timings = compare("tiny graph", make_call, backends, min(arguments.seconds, 1))
    for backend in backends:
        added = timings[backend].seconds - timings["eager"].seconds
        print(f"added to each call, {backend}: {format_time(added)}")
    print()


def first_call(backends, arguments):
    """Each call in a new process: with empty caches, then with what that process left."""
    rows = []
    for name in arguments.models:
        for backend in backends:
            with tempfile.TemporaryDirectory() as folder:
                # Inductor keeps its precompiled headers in TMPDIR.
                caches = ("TORCHINDUCTOR_CACHE_DIR", "TORCHONNXMLIR_CACHE_DIR", "TMPDIR")
                environment = os.environ | dict.fromkeys(caches, folder)
                command = [sys.executable, "-m", __spec__.name, "--time-one", name, backend]
                command += ["--threads", str(arguments.threads)]
                times = [
                    json.loads(subprocess.check_output(command, env=environment)) for _ in range(2)
                ]
            rows.append((name, backend, *map(format_time, times)))
    print(format_table(("first call", "back end", "cold", "warm"), rows) + "\n")


def time_first_call(name, backend):
    model, inputs = load(name)
    start = time.perf_counter()
    with torch.no_grad():
        compile_for(backend, model)(**inputs)
    print(time.perf_counter() - start)


def main():
    tasks = {
        "inference": inference,
        "training": training,
        "overhead": overhead,
        "first-call": first_call,
    }
    parser = argparse.ArgumentParser(
        "python -m benchmarks.torch_backends",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("tasks", nargs="*", metavar="TASK", help=f"default: all of {', '.join(tasks)}")
    add("--backends", nargs="+", help="create_compiled_model's, omep-freeze or inductor-freeze")
    add("--models", nargs="+", choices=MODELS, default=["distilbert", "distilgpt2"])
    add("--threads", type=int, default=torch.get_num_threads())
    add("--seconds", type=float, default=3, help="for each back end in each table")
    add("--time-one", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - set(tasks):
        parser.error(f"no task is named {min(unknown)}; the tasks are {', '.join(tasks)}")
    torch.set_num_threads(arguments.threads)
    if arguments.time_one:
        time_first_call(*arguments.time_one)
        return
    print(f"{describe_host()}, {arguments.threads} threads, torch {torch.__version__}\n")
    for task in arguments.tasks or tasks:
        backends = [
            name for name in arguments.backends or DEFAULT_BACKENDS[task] if name != "eager"
        ]
        tasks[task](backends, arguments)


if __name__ == "__main__":
    main()
