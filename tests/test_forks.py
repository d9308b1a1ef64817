"""A fork beside a thread that is making the process's first session."""

import pytest

from tests.provider.models import save
from tests.provider.processes import run_python

PROGRAM = """
import os, signal, sys, threading
import onnxruntime, omep

def make():
    options = {"placement": "all", "compiler": "embedded"}
    session = omep.InferenceSession(sys.argv[1], providers=[("OnnxMlirProvider", options)])
    return session.report().compiled_nodes

class PauseInImport:
    def find_spec(self, name, *_):
        if name == sys.argv[2] and not importing.is_set():
            importing.set()
            forked.wait(0.5)

importing, forked = threading.Event(), threading.Event()
sys.meta_path.insert(0, PauseInImport())
thread = threading.Thread(target=make)
thread.start()
assert importing.wait(100)
child = os.fork()
if child == 0:
    signal.alarm(100)
    os._exit(make())
forked.set()
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
thread.join()
"""


@pytest.mark.parametrize("module", ["omep.session.patch", "omep.compilers.embedded.pipeline"])
@pytest.mark.linux
def test_the_child_can_make_a_session_of_its_own(tmp_path, module):
    """The thread holds the module's import lock when the fork is asked for."""
    output, errors = run_python(PROGRAM, save(tmp_path), module, OMEP_CACHE_DIR=tmp_path / "cache")
    assert output == "4\n", errors
    assert "Exception" not in errors
