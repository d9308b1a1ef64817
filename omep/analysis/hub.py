"""Models on Hugging Face, named as ``hf:OWNER/REPOSITORY[@REVISION]/PATH``."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from omep.errors import InputError

PREFIX = "hf:"
#: The revision stands after the repository, as in the hub's own URLs, or after the file's suffix.
_NAME = re.compile(
    r"(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?"
    r"/(?P<file>.+?)(?:(?<=\.onnx|\.json)@(?P<trailing>.+))?"
)


def parse_name(text: str) -> tuple[str, str | None, str]:
    """The repository, the revision if there is one, and the file."""
    found = _NAME.fullmatch(text.removeprefix(PREFIX).strip("/"))
    if found is None:
        form = "hf:OWNER/REPOSITORY/PATH, as in hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
        raise InputError(f"{text} names no file: write {form}")
    if found["revision"] and found["trailing"]:
        raise InputError(f"{text} names two revisions")
    revision = found["revision"] or found["trailing"]
    return found["repository"], revision and unquote(revision), found["file"]


def download(text: str, companions: Callable[[Path], Iterable[str]]) -> Path:
    """The file, with those that ``companions`` finds it to need, and theirs in turn."""
    from huggingface_hub import cached_assets_path, hf_hub_download

    repository, revision, name = parse_name(text)
    cached = Path(hf_hub_download(repository, name, revision=revision))
    if not any(companions(cached)):
        return cached
    # The cache holds links into several folders, and ORT refuses data from outside the model's.
    commit = cached.parents[len(PurePosixPath(name).parts) - 1].name
    folder = cached_assets_path("omep", repository, commit)
    names = [name]
    for one in names:
        path = Path(hf_hub_download(repository, one, revision=commit, local_dir=folder))
        for location in sorted(set(companions(path))):
            other = posixpath.normpath(posixpath.join(posixpath.dirname(one), location))
            if other.startswith(("../", "/")):
                raise InputError(f"{one} names a file outside its repository: {location}")
            names += [other] * (other not in names)
    return folder / name
