"""Copies a folder of onnxruntime-genai around a decoder that is compiled ahead."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from omep.analysis.model_files import GenaiConfig, external_files
from omep.errors import InputError
from omep.files import replacing
from omep.options import PROVIDER_NAME


@contextlib.contextmanager
def copying_folder(config: GenaiConfig, output: Path) -> Iterator[Path]:
    """Yields the path for the new decoder. If the block ends well, ``output`` has that, the
    folder's other files, and a configuration that names the provider."""
    source, output = Path(os.path.normpath(config.path.parent.absolute())), output.resolve()
    decoder = Path(os.path.normpath(config.decoder.absolute()))
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{output} exists already; name a new folder to write")
    if not output.parent.is_dir():
        raise InputError(f"cannot write {output}: there is no folder {output.parent}")
    if output.is_relative_to(source.resolve()):
        raise InputError(f"{output} is inside the folder that is compiled; name one outside it")
    if not decoder.is_relative_to(source):
        raise InputError(f"{config.path} names a decoder outside its folder")
    replaced = {source / config.path.name, *_files_of(decoder)}
    # Another model of the folder may read the same file of weights.
    others = (path for path in source.rglob("*.onnx") if path != decoder and path.is_file())
    replaced -= {file for other in others for file in _files_of(other)}

    with replacing(output) as partial:
        _copy_folder(source, partial, replaced)
        new = partial / decoder.relative_to(source)
        if (taken := new.with_name(f"{new.name}.data")).exists():
            raise InputError(f"{taken.name} is needed as it is, so the new weights have no name")
        new.parent.mkdir(parents=True, exist_ok=True)
        yield new
        (partial / config.path.name).write_text(_with_provider(config.path), "utf-8")
        if output.exists():
            output.rmdir()  # Windows replaces no folder, even an empty one.


def _copy_folder(source: Path, copy: Path, left_out: set[Path]) -> None:
    """Without hidden files, such as .git, and without permissions: the source may be read-only."""
    copy.mkdir()
    for path in source.iterdir():
        if path.name.startswith(".") or path in left_out:
            continue
        if path.is_dir():
            _copy_folder(path, copy / path.name, left_out)
        else:
            shutil.copyfile(path, copy / path.name)


def _files_of(model: Path) -> list[Path]:
    return [model, *(Path(os.path.normpath(model.parent / name)) for name in external_files(model))]


def _with_provider(path: Path) -> str:
    """It leaves trust_compiled_model to whoever opens the folder."""
    config = json.loads(path.read_bytes())
    settings = config["model"]["decoder"].setdefault("session_options", {})
    settings["provider_options"] = [{PROVIDER_NAME: {}}]
    return json.dumps(config, indent=4) + "\n"
