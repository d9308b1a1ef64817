"""The ``options`` of ``torch.compile``, checked and split between the bridge and the provider."""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import onnxruntime

from omep.errors import OptionError
from omep.options import PROVIDER_NAME, Options, parse_options
from omep.torch import config

CPU_PROVIDER = "CPUExecutionProvider"
#: The first opset with Gelu.
DEFAULT_OPSET = 20
#: torch's exporter writes 18, from which ONNX's converters lead to these.
OPSETS = range(17, 26)

_BRIDGE_OPTIONS = ("providers", "target_opset", "freeze", "use_fused_aten_ops")
_Pairs = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class ExportSettings:
    """Everything but the graph that shapes an exported model."""

    opset: int = DEFAULT_OPSET
    fused_attention: bool = False
    fold_constants: bool = True
    #: Names of onnxscript's rewrite rules.
    rewrites: tuple[str, ...] = ()
    #: Whether inputs are ``input0``, ``input1``... or keep their names in torch's graph.
    rename_inputs: bool = True


@dataclass(frozen=True)
class SessionSettings:
    """What runs an exported model."""

    providers: tuple[tuple[str, _Pairs], ...]
    ort_optimize: bool = True
    #: ONNX's reference evaluator stands in for ONNX Runtime.
    reference: bool = False


@dataclass(frozen=True)
class Settings:
    export: ExportSettings
    session: SessionSettings
    options: Options
    freeze: bool = False
    #: Is told the name, the bytes and the applied rewrites of each model that a graph uses.
    on_model: Callable[[str, bytes, Mapping[str, int]], None] | None = field(
        default=None, compare=False
    )


def chosen_cache_dir() -> Path | None:
    """The folder that ``config`` or the bridge's environment variable names, if either does."""
    folder = config.cache_dir or os.environ.get("TORCHONNXMLIR_CACHE_DIR")
    return Path(folder).expanduser().absolute() if folder else None


def parse_settings(options: Mapping[str, Any] | None) -> Settings:
    given = dict(options or {})
    # onnx-mlir's package has this name for the option.
    if image := given.pop("compiler_image_name", None):
        given["compiler_image"] = given.get("compiler_image") or image
    _check_names(given)
    own = {name: given.pop(name, None) for name in _BRIDGE_OPTIONS}
    if given.get("cache_dir") is None:
        given["cache_dir"] = chosen_cache_dir()
    providers = _providers(own["providers"])
    given = dict(providers.get(PROVIDER_NAME, {})) | {
        name: _text(value) for name, value in given.items() if value is not None
    }
    if PROVIDER_NAME in providers:
        providers[PROVIDER_NAME] = given
    return Settings(
        ExportSettings(_opset(own["target_opset"]), _flag("use_fused_aten_ops", own)),
        SessionSettings(
            tuple((name, tuple(sorted(pairs.items()))) for name, pairs in providers.items())
        ),
        parse_options(given),
        _flag("freeze", own),
    )


def _check_names(given: Mapping[str, Any]) -> None:
    known = [*_BRIDGE_OPTIONS, *(option.name for option in fields(Options))]
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(str(name), known, n=1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Known: {', '.join(known)}."
            raise OptionError(f"Unknown option {name!r}. {hint}")


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return str(int(value))
    if isinstance(value, list | tuple | set | frozenset):
        return ",".join(sorted(map(str, value)))
    return str(value)


def _flag(name: str, own: Mapping[str, Any]) -> bool:
    text = _text(own[name] or False).lower()
    if text not in ("0", "1", "false", "true"):
        raise OptionError(f"Option {name!r} takes True or False, not {own[name]!r}.")
    return text in ("1", "true")


def _opset(value: Any) -> int:
    if value is None:
        return DEFAULT_OPSET
    if not (str(value).isdecimal() and int(value) in OPSETS):
        raise OptionError(
            f"Option 'target_opset' takes a number from {OPSETS[0]} to {OPSETS[-1]}, not {value!r}."
        )
    return int(value)


def _providers(value: Any) -> dict[str, dict[str, str]]:
    """ONNX Runtime's forms: names, or pairs of a name and its options."""
    entries = [value] if isinstance(value, str) else value or [PROVIDER_NAME]
    available = dict.fromkeys([PROVIDER_NAME, *onnxruntime.get_available_providers()])
    providers = {}
    for entry in entries if isinstance(entries, list | tuple) else [entries]:
        match entry:
            case str(name):
                options: Mapping[str, Any] = {}
            case (str(name), Mapping() as options):
                pass
            case _:
                raise OptionError(
                    f"Option 'providers' takes names or (name, options) pairs, not {entry!r}."
                )
        if name not in available:
            raise OptionError(
                f"This build of onnxruntime has no {name}. It has: {', '.join(available)}."
            )
        providers[name] = {key: _text(item) for key, item in options.items()}
    providers.setdefault(CPU_PROVIDER, {})
    return providers
