"""The reader in C against the Python libraries that write the format. Its code is only bytes."""

import contextlib
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omep.errors import CompiledModelError
from omep.graph.model import DType, Graph, Node, TensorType
from omep.native.cpu import host_cpu
from omep.native.platform.targets import SYSTEM
from omep.options import Options
from omep.provider import abi, library
from omep.provider.epcontext.bundle import Bundle, weight_checksum
from omep.provider.epcontext.reader import ContextReader

HOST = host_cpu().arch
LETTERS = 'au0 "\n\t\x01\x7fé模\uffff😀'
NAMES, TEXTS = st.text(LETTERS, min_size=1), st.text(LETTERS + "/\\\0")
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**64), 2**64) | st.floats(allow_nan=False) | TEXTS,
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner),
    max_leaves=8,
)


class FileReader(ContextReader):
    """A double that gives the files in place of loading them."""

    def _load(self, stored):
        return {f.name.decode(): bytes(f.bytes.view()) for f in stored.files[: stored.file_count]}


@pytest.fixture(scope="module")
def shim():
    abi.declare(loaded := library.load_shim(None))
    return loaded


def read(shim, weights=(), files=None, details=None, codes=((SYSTEM, HOST),), checked=None):
    constants = {f"w{index}": weight for index, weight in enumerate(weights)}
    types = {name: TensorType(DType.of(array), array.shape) for name, array in constants.items()}
    bundle = Bundle(2)
    stored = {name: bundle.add_file(data) for name, data in (files or {"r": b""}).items()}
    manifest = {"compiler": "double", "library": next(iter(stored)), "details": details or {}}
    manifest["weights"] = list(range(len(weights)))
    common = {"manifest": manifest, "files": stored}
    bundle.regions["region0"] = {
        "inputs": [],
        "outputs": [],
        "weights": [(int(known.dtype), known.shape) for known in types.values()],
        "checksums": [weight_checksum(weight) for weight in checked or weights],
        "nodes": [],
        "variants": [{"cpu": cpu, **common, **({"system": s} if s else {})} for s, cpu in codes],
    }
    attributes = {"ep_cache_context": bundle.to_bytes(), "partition_name": b"region0"}
    node = Node("EPContext", tuple(constants), (), attributes)
    with contextlib.closing(FileReader(shim, {}, Options(trust_compiled_model=True), "")) as reader:
        return reader.open(Graph((node,), (), (), types, constants, {}), node)


def test_checksums_are_xxh3_at_every_length(shim):
    data = np.random.default_rng(0).integers(0, 256, (16 << 20) + 5000, np.uint8)
    weights = [data[1 : 1 + size] for size in (*range(1100), 2047, 2048, 2049, data.size - 1)]
    assert len(read(shim, weights).weights) == len(weights)
    for size in (1, 7, 16, 100, 240, 1025):
        with pytest.raises(CompiledModelError, match="'w0' is not the one"):
            read(shim, [data[:size]], checked=[data[1 : 1 + size]])


def test_every_element_type_of_a_node_is_read(shim):
    for dtype in map(DType, (*range(1, 8), *range(9, 14), 16)):
        assert read(shim, [np.zeros(3, dtype.numpy)]).weights[0].dtype == dtype.numpy


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(NAMES, st.binary(), min_size=1), JSON)
def test_any_name_and_any_json_come_back(shim, files, value):
    found = read(shim, files=files, details={"value": value})
    assert (found.library, found.report.details["value"]) == (files, value)


def test_an_archive_of_more_than_two_gigabytes_has_the_same_reader(shim, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    files = {"r": bytes(range(200)), "small": b"x", "companion": bytes(50)}
    assert read(shim, files=files).library == files


def test_code_for_another_system_is_passed_over(shim):
    other = "windows" if SYSTEM != "windows" else "linux"
    found = read(shim, codes=[(other, host_cpu().identity), (SYSTEM, HOST)])
    assert found.report.details["compiled_ahead_for"] == HOST
    with pytest.raises(CompiledModelError, match=f"it needs {other}-{HOST} or future\\."):
        read(shim, codes=[(other, HOST), (SYSTEM, f"{HOST}+future")])


def test_code_that_names_no_system_is_for_linux(shim):
    refused = pytest.raises(CompiledModelError, match="it needs linux-")
    with contextlib.nullcontext() if SYSTEM == "linux" else refused:
        assert read(shim, codes=[(None, HOST)]).library == {"r": b""}
