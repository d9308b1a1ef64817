"""``dump_dir``: each region as a model of its own, beside what its compiler wrote."""

from __future__ import annotations

import shutil
import warnings
from collections.abc import Container
from pathlib import Path

from omep.errors import OmepWarning
from omep.graph.model import Graph


def dump_region(
    dump_dir: Path, key: str, region: Graph, folder: Path, skipped: Container[str]
) -> None:
    from google.protobuf.message import EncodeError

    from omep.graph.onnx_io import to_model

    target = dump_dir / f"region-{key[:12]}"
    try:
        target.mkdir(parents=True, exist_ok=True)
        for path in folder.iterdir():
            if path.is_file() and path.name not in skipped and not path.name.startswith("."):
                shutil.copyfile(path, target / path.name)
        (target / "region.onnx").write_bytes(to_model(region).SerializeToString())
    except (OSError, ValueError, EncodeError) as error:
        warnings.warn(
            f"omep cannot dump a region in {dump_dir}: {error}", OmepWarning, stacklevel=2
        )
