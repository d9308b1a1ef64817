"""A model's files: which there are, and what is wrong with them when ONNX Runtime refuses one."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from omep.comparison.rounding import graphs_in
from omep.errors import InputError

GENAI_CONFIG = "genai_config.json"
#: What people have in place of a model or its weights, by how the file begins.
_IMPOSTORS = {
    rb"(\xef\xbb\xbf)?version https://git-lfs": (
        "is a git-lfs pointer, not the file itself: run `git lfs pull` in its repository"
    ),
    rb"(?i)(\xef\xbb\xbf)?\s*(<!doctype html|<html|<head|<!--)": (
        "is a web page: download the raw file, not the page that shows it"
    ),
    rb"PK\x03\x04": "is a ZIP archive or a PyTorch checkpoint, not an ONNX model",
    rb"\x1f\x8b\x08": "is compressed with gzip: unpack it first",
    rb"GGUF": "is a GGUF file for llama.cpp, not an ONNX model",
    rb'(?s).{4}\0{4}\{"': "is a safetensors file of weights, not an ONNX model",
}
#: A model's first field is the version of its format.
_ONNX_START = re.compile(rb"\x08[\x01-\x1f]")


@dataclass(frozen=True)
class GenaiConfig:
    """What the commands need of a folder of onnxruntime-genai."""

    path: Path
    decoder: Path
    context_length: int
    vocab_size: int
    #: The decoder's names for these.
    input_ids: str
    attention_mask: str
    logits: str

    @classmethod
    def read(cls, path: Path) -> GenaiConfig:
        try:
            model = json.loads(path.read_bytes())["model"]
            decoder = model["decoder"]
            names = {**decoder.get("inputs", {}), **decoder.get("outputs", {})}
            return cls(
                path,
                path.parent / decoder["filename"],
                int(model["context_length"]),
                int(model["vocab_size"]),
                *(names.get(role, role) for role in ("input_ids", "attention_mask", "logits")),
            )
        except KeyError as error:
            raise InputError(f"{path} has no entry {error}") from error
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(_impostor(path) or f"cannot read {path}: {error}") from error


def companions(path: Path) -> list[str]:
    """The files that this one names, relative to its folder."""
    if path.name == GENAI_CONFIG:
        return [os.path.relpath(GenaiConfig.read(path).decoder, path.parent)]
    return list(external_files(path))


def _parse(path: Path) -> onnx.ModelProto | None:
    try:
        return onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        return None


def read_model(path: Path) -> onnx.ModelProto:
    """The model without its external data; an empty one if the file is of another format."""
    return _parse(path) or onnx.ModelProto()


def external_files(path: Path) -> dict[str, int]:
    """The model's files of weights, relative to its folder, and how long each must at least be."""
    sizes: dict[str, int] = {}
    for tensor in _tensors(read_model(path)):
        entries = {entry.key: entry.value for entry in tensor.external_data}
        if location := entries.get("location"):
            numbers = (entries.get(key, "") for key in ("offset", "length"))
            end = sum(int(number) for number in numbers if number.isdecimal())
            sizes[location] = max(sizes.get(location, 0), end)
    return sizes


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for graph in graphs_in(model):
        yield from graph.initializer
        yield from (a.t for node in graph.node for a in node.attribute if a.HasField("t"))


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(256)


def _impostor(path: Path) -> str | None:
    start = _start(path)
    return next((f"{path} {w}" for magic, w in _IMPOSTORS.items() if re.match(magic, start)), None)


def diagnose(path: Path) -> str | None:
    """Why the files hold no whole model, if they do not."""
    if not path.is_file():
        return f"there is no file {path}"
    if words := _impostor(path):
        return words
    start, model = _start(path), _parse(path)
    if model is None or not model.HasField("graph") or not model.opset_import:
        if _ONNX_START.match(start):
            return f"{path} is cut short or damaged: it has {path.stat().st_size:,} bytes"
        # ORT's own format has its name at byte 4.
        empty = "" if start else ": it is empty"
        return None if start[4:8] == b"ORTM" else f"{path} is not an ONNX model{empty}"
    for location, least in external_files(path).items():
        data = path.parent / location
        if not data.is_file():
            return f"{path} keeps its weights in {data}, which is missing"
        if words := _impostor(data):
            return words
        if (size := data.stat().st_size) < least:
            return f"{data} is cut short: it has {size:,} bytes, and the model needs {least:,}"
    return None
