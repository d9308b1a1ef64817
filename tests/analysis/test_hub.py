"""`hf:` names, against a double of the hub that serves a folder on this machine."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import onnx
import pytest

from omep.analysis.hub import parse_name
from omep.errors import InputError
from tests import support

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


@pytest.mark.parametrize(
    ("text", "revision", "file"),
    [
        ("hf:o/r/onnx/m.onnx", None, "onnx/m.onnx"),
        ("hf://o/r@v1.0/onnx/m.onnx", "v1.0", "onnx/m.onnx"),
        ("hf:o/r@refs/pr/7/m.onnx", "refs/pr/7", "m.onnx"),
        ("hf:o/r@team%2Fbranch/m.onnx", "team/branch", "m.onnx"),
        ("hf:o/r/onnx/m.onnx@refs/pr/7", "refs/pr/7", "onnx/m.onnx"),
        ("hf:o/r/m@2x.onnx", None, "m@2x.onnx"),
    ],
)
def test_a_name_may_have_a_revision(text, revision, file):
    assert parse_name(text) == ("o/r", revision, file)


@pytest.mark.parametrize("text", ["hf:o/r@main", "hf:o/r@/m.onnx", "hf:o/r@a/m.onnx@b"])
def test_a_name_that_is_incomplete_or_ambiguous_is_refused(text):
    with pytest.raises(InputError):
        parse_name(text)


@pytest.fixture
def hub_double(tmp_path):
    """Yields its address. Each revision has a model of its own, with external data."""
    for (revision, commit), op_type in zip(COMMITS.items(), ("MatMul", "Add"), strict=True):
        folder = tmp_path / "hub" / commit / "onnx"
        folder.mkdir(parents=True)
        weights = {"w": support.random(16, 16, seed=len(revision))}
        model = support.model([support.node(op_type, "x w", "y")], {"x": [16, 16]}, "y", weights)
        onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="m.onnx_data")

    class HubDouble(BaseHTTPRequestHandler):
        def do_HEAD(self):
            revision, _, name = self.path.removeprefix("/o/r/resolve/").partition("/")
            commit = COMMITS.get(revision, revision)
            path = tmp_path / "hub" / commit / name
            content = path.read_bytes() if path.is_file() else b""
            self.send_response(200 if content else 404)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", len(content))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with HTTPServer(("127.0.0.1", 0), HubDouble) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.linux
def test_external_data_lies_beside_its_model_in_each_revision(hub_double, tmp_path):
    """The hub's client reads its settings as it is imported, so it gets a process of its own."""
    code = """if True:
        import sys
        from omep.analysis.models import Model, resolve_model
        for name in sys.argv[1:]:
            Model(resolve_model(name)).on_ort()
            print(resolve_model(name))"""
    own = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    own |= {"HF_ENDPOINT": hub_double, "HF_HOME": str(tmp_path / "home"), "NO_PROXY": "127.0.0.1"}
    for offline in "01":
        command = [sys.executable, "-c", code, "hf:o/r/onnx/m.onnx", "hf:o/r@v1/onnx/m.onnx"]
        printed = subprocess.check_output(command, env=own | {"HF_HUB_OFFLINE": offline}, text=True)
        paths = [tmp_path / line for line in printed.splitlines()]
        assert [onnx.load(path).graph.node[0].op_type for path in paths] == ["MatMul", "Add"]
        for path in paths:
            assert path.with_name("m.onnx_data").resolve().parent == path.resolve().parent
            assert not path.is_symlink()
