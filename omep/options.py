"""The provider options: one table for ONNX Runtime, torch and the command."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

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
    precision: str = "fp32"
    runtime: str = "native"
    verify: int = 0
    compile_timeout: float = 300.0
    trust_compiled_model: bool = False
    cache_dir: Path | None = None
    dump_dir: Path | None = None
