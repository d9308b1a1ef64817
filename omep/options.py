"""The provider options: one table for ONNX Runtime, torch and the command."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omep.errors import OptionError

PROVIDER_NAME = "OnnxMlirProvider"


@dataclass(frozen=True)
class Options:
    compiler: str = "auto"
    compiler_path: str | None = None
    compiler_image: str | None = None
    compile_options: str | None = None
    placement: str = "auto"
    exclude_ops: frozenset[str] = frozenset()
    on_error: str = "fallback"
    startup: str = "wait"
    precision: str = "fp32"
    winograd: str = "auto"
    runtime: str = "native"
    verify: int = 0
    compile_timeout: float = 300.0
    trust_compiled_model: bool = False
    cache_dir: Path | None = None
    dump_dir: Path | None = None
    padding: str = "exact"
    kernels: str = "auto"
    #: No option: the embedded compiler's variants that ``omep tune`` chose, as (name, value).
    kernel_choices: tuple[tuple[str, str], ...] = ()


def _text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise ValueError("text")
    return os.fsdecode(value)


def _word(value: Any) -> str:
    return str(value).strip().lower()


def _path(value: Any) -> Path:
    return Path(os.path.expanduser(_text(value))).absolute()  # noqa: PTH111 (Path's may raise)


def _op_types(value: Any) -> frozenset[str]:
    items = value if isinstance(value, list | tuple | set | frozenset) else [value]
    names = frozenset(name for item in items for name in _text(item).replace(",", " ").split())
    if not all(name.isidentifier() for name in names):
        raise ValueError("op types with commas between them, such as Conv,MatMul")
    return names


def _count(value: Any) -> int:
    word = {"true": "1", "false": "0"}.get(_word(value), _word(value))
    if not word.isdecimal():
        raise ValueError("a whole number, 0 or more")
    return int(word)


def _seconds(value: Any) -> float:
    try:
        seconds = float(str(value))
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise ValueError("a number of seconds above 0")
    return seconds


def _switch(value: Any) -> bool:
    if _word(value) not in ("0", "1", "false", "true"):
        raise ValueError("0 or 1")
    return _word(value) in ("1", "true")


@dataclass(frozen=True)
class Option:
    name: str
    help: str
    choices: tuple[str, ...] = ()
    #: Raises ValueError, saying what it expects.
    convert: Callable[[Any], Any] = _word
    metavar: str | None = None

    @property
    def variable(self) -> str:
        return f"OMEP_{self.name.upper()}"

    def parse(self, value: Any, source: str) -> Any:
        try:
            parsed = self.convert(value)
        except ValueError as expected:
            raise OptionError(f"{source} must be {expected}, not {value!r}.") from None
        if self.choices and parsed not in self.choices:
            listed = ", ".join(self.choices)
            hint = suggestion(parsed, self.choices)
            raise OptionError(f"{source} must be one of {listed}, not {value!r}.{hint}")
        return parsed


OPTION_TABLE = (
    Option("compiler", "which compiler builds the regions", ("auto", "embedded", "onnx-mlir")),
    Option("compiler_path", "the onnx-mlir program", convert=_text, metavar="PATH"),
    Option("compiler_image", "a container image with onnx-mlir", convert=_text, metavar="IMAGE"),
    Option("compile_options", "flags for onnx-mlir", convert=_text, metavar="FLAGS"),
    Option("kernels", "whose kernels onnx-mlir's code calls", ("auto", "omep", "onnx-mlir")),
    Option("placement", "compile what should beat ORT, or all that can be", ("auto", "all")),
    Option("exclude_ops", "op types to leave on ORT", convert=_op_types, metavar="OP,OP"),
    Option("on_error", "what a failed compile leads to", ("fallback", "raise")),
    Option("startup", "whether a new session waits for its compile", ("wait", "background")),
    Option("precision", "the inputs of matmuls and convolutions", ("fp32", "bf16", "int8")),
    Option("padding", "whether outputs may have zeros for padded tokens", ("exact", "skip")),
    Option("winograd", "whether convolutions may use Winograd's method", ("auto", "off")),
    Option("runtime", "what calls onnx-mlir's libraries", ("native", "om_pyrt")),
    Option("verify", "compare regions with ORT on the first N runs", convert=_count, metavar="N"),
    Option("compile_timeout", "the time for one region", convert=_seconds, metavar="SECONDS"),
    Option("trust_compiled_model", "load a model's native code", convert=_switch, metavar="0|1"),
    Option("cache_dir", "where compiled code is kept", convert=_path, metavar="FOLDER"),
    Option("dump_dir", "where to write regions' ONNX and source", convert=_path, metavar="FOLDER"),
)


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, after a space; or nothing."""
    import difflib  # Only a mistake should wait for the import.

    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def parse_options(given: Mapping[str, Any] | None = None) -> Options:
    """Read each option from ``given``, else from the environment. Empty text is the default."""
    given = dict(given or {})
    # As onnx-mlir's own Python packages call it.
    image = given.pop("compiler_image_name", None)
    if image and given.get("compiler_image") not in (None, "", image):
        raise OptionError("compiler_image and compiler_image_name are one option; give it once.")
    given |= {"compiler_image": image} if image else {}
    names = [option.name for option in OPTION_TABLE]
    for name in given:
        if name not in names:
            hint = suggestion(_word(name), names) or f" The options are {', '.join(names)}."
            raise OptionError(f"{PROVIDER_NAME} has no option {name!r}.{hint}")
    values = {}
    for option in OPTION_TABLE:
        value, source = given.get(option.name), f"The option {option.name}"
        if value is None:
            value, source = os.environ.get(option.variable, ""), option.variable
        if not (isinstance(value, str) and not value.strip()):
            values[option.name] = option.parse(value, source)
    return Options(**values)


def format_options(options: Options) -> dict[str, str]:
    """The options that differ from their defaults, as the text that ORT passes on."""
    defaults = Options()
    texts = {}
    for option in OPTION_TABLE:
        value = getattr(options, option.name)
        if value == getattr(defaults, option.name):
            continue
        if isinstance(value, frozenset):
            value = ",".join(sorted(value))
        texts[option.name] = str(int(value) if isinstance(value, bool) else value)
    return texts
