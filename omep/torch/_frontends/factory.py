"""One factory for every back end, so that a script can compare them."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func

from omep.errors import OptionError
from omep.options import PROVIDER_NAME
from omep.torch._dynamo.backend import compile_dynamo_graph
from omep.torch._export.store import operator_name
from omep.torch._frontends.intercept import show
from omep.torch._settings import CPU_PROVIDER, parse_settings

_OTHER_NAMES = {"backort": "ort", "custom": "ort+", "plug": "ort+"}
_BRIDGES = {
    "omep": PROVIDER_NAME,
    "ort": CPU_PROVIDER,
    "ort+": CPU_PROVIDER,
    "trt": "TensorrtExecutionProvider",
    "debug": CPU_PROVIDER,
}
_BACKENDS = ("eager", "inductor", *_BRIDGES, "dynger", *_OTHER_NAMES)

_Path = str | os.PathLike[str]


def create_compiled_model(
    model: Any,
    backend: str,
    target_opset: int | None = None,
    use_dynamic: bool = False,
    verbose: int = 0,
    enable_pattern: str | Iterable[str] | None = "default",
    disable_pattern: str | Iterable[str] | None = None,
    return_storage: bool = False,
    rename_inputs: bool = True,
    dump_prefix: _Path | None = None,
    dump_patterns: _Path | None = None,
    optimize: bool = True,
    ort_optimize: bool = True,
    use_fused_aten_ops: bool = False,
    processor: str = "CPU",
    order_algorithm: str | None = "NONE",
) -> Any:
    """``model`` on the named back end; with ``return_storage``, paired with its ONNX models.

    The storage is ``{"instance": [{"name": ..., "onnx": ModelProto, "patterns": ...}, ...]}``,
    and fills as graphs are compiled.
    """
    _check_backend(backend)
    _check_processor(processor, backend)
    if str(order_algorithm).upper() != "NONE":
        raise OptionError(
            f"order_algorithm can only be 'NONE', not {order_algorithm!r}: nodes keep the order "
            "of torch's graph."
        )
    backend = _OTHER_NAMES.get(backend, backend)
    storage: dict[str, list[dict[str, Any]]] = {"instance": []}

    def on_model(name: str, content: bytes, patterns: Mapping[str, int]) -> None:
        if verbose:
            print(f"[{backend}] {name}: {len(content)} bytes, patterns {dict(patterns)}")
        if dump_prefix is not None:
            _write(Path(f"{os.fspath(dump_prefix)}_{name}.onnx"), content)
        if dump_patterns is not None:
            _write(Path(dump_patterns, f"{name}.json"), json.dumps(patterns, indent=2).encode())
        if return_storage:
            import onnx

            proto = onnx.load_from_string(content)
            storage["instance"].append({"name": name, "onnx": proto, "patterns": dict(patterns)})

    if backend == "eager":
        compiled = model
    elif backend == "inductor":
        compiled = torch.compile(model, backend="inductor", dynamic=use_dynamic)
    elif backend == "dynger":
        printing = aot_autograd(
            fw_compiler=lambda graph, _: make_boxed_func(_ShapePrinter(graph).run)
        )
        compiled = torch.compile(model, backend=printing, dynamic=use_dynamic)
    else:
        settings = parse_settings(
            {
                "providers": [_BRIDGES[backend]],
                "target_opset": target_opset,
                # The reference evaluator cannot run ATen nodes.
                "use_fused_aten_ops": use_fused_aten_ops and backend != "debug",
            }
        )
        rewrites: tuple[str, ...] = ()
        if backend == "ort+" and optimize:
            from omep.torch._export.patterns import select_patterns

            rewrites = select_patterns(enable_pattern, disable_pattern)
        settings = dataclasses.replace(
            settings,
            export=dataclasses.replace(
                settings.export,
                fold_constants=optimize,
                rewrites=rewrites,
                rename_inputs=rename_inputs,
            ),
            session=dataclasses.replace(
                settings.session, ort_optimize=ort_optimize, reference=backend == "debug"
            ),
            on_model=on_model,
        )

        def bridge(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            return compile_dynamo_graph(graph, inputs, settings)

        compiled = torch.compile(model, backend=bridge, dynamic=use_dynamic)
    return (compiled, storage) if return_storage else compiled


def get_fused_aten_ops_dispatcher() -> dict[Any, Callable[..., Any]]:
    """The conversions that ``use_fused_aten_ops`` uses: by operator, a writer of its ATen node.

    It is also a ``custom_translation_table`` for ``torch.onnx.export``.
    """
    from omep.torch._export.templates import fused_conversions

    return fused_conversions()


def _check_processor(processor: str, backend: str) -> None:
    """``processor`` may be a list with commas, and each item must be where the back end runs."""
    own = "CUDA" if backend == "trt" else "CPU"
    if not {name.strip().upper() for name in str(processor).split(",")} <= {"CPU", own}:
        raise OptionError(
            f"processor cannot be {processor!r}: the {backend!r} back end is for the {own}."
        )


def _check_backend(backend: str) -> None:
    if backend == "ortmodule":
        raise OptionError(
            "The 'ortmodule' back end needs onnxruntime-training, whose last release is too old "
            "for this provider. Use 'ort', which trains too."
        )
    if backend not in _BACKENDS:
        raise OptionError(f"Unknown back end {backend!r}. Known: {', '.join(_BACKENDS)}.")


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


class _ShapePrinter(fx.Interpreter):  # type: ignore[misc]
    """Runs a graph node by node in torch, and prints the shapes that go in and come out."""

    def run_node(self, node: fx.Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        args, _ = self.fetch_args_kwargs_from_env(node)
        result = super().run_node(node)
        print(f"{node.name} = {operator_name(node)}{show(args)} -> {show(result)}")
        return result
