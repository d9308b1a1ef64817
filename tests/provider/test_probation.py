"""Linux stands in for an untested system here. This tests the probe, and no such system."""

import json
import os

import pytest

from tests.provider.processes import ROOT, run_python

#: Runs in every process. With CRASH set, loading any compiled code crashes.
SITE = """
import ctypes, os, sys
from omep.native.platform import host, libc
host._TESTED_SYSTEMS = ()
with open(os.environ["STARTS"], "a") as file:
    print(sys.orig_argv.count("omep.session.probe"), file=file)
if os.environ.get("CRASH"):
    libc.load = lambda *_: os.abort()
"""
TWO_SESSIONS = """
from tests import support
from tests.provider import doubles
for _ in range(2):
    session = support.provider_session(doubles.MODEL, on_error="fallback")
    assert doubles.run(session, 1) == [2.5]
print(session.report().compiled_nodes)
"""
DOCTOR = "from omep.cli.main import main; main(['doctor', '--json'])"


@pytest.mark.linux
def test_a_probe_that_crashes_keeps_omep_off_until_doctor_sees_it_pass(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITE)
    starts, path = tmp_path / "starts", os.pathsep.join([str(tmp_path), str(ROOT)])

    def run(code, **more):
        variables = {"PYTHONPATH": path, "STARTS": starts, "OMEP_CACHE_DIR": tmp_path / "cache"}
        return *run_python(code, **variables, **more), starts.read_text().count("1")

    output, errors, probes = run(TWO_SESSIONS, CRASH=1)
    assert (output, errors.count("OmepWarning"), probes) == ("0\n", 1, 1)
    assert "untested on linux" in errors
    assert "its probe crashed" in errors
    assert run(TWO_SESSIONS) == (output, errors, 1)

    output, _, probes = run(DOCTOR)
    findings = {check["name"]: check for check in json.loads(output)["checks"]}
    assert (findings["provider"]["status"], probes) == ("ok", 2)
    assert "(untested)" in findings["platform"]["detail"]
    assert run(TWO_SESSIONS) == ("1\n", "", 2)
