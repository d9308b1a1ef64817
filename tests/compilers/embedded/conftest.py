"""Compiled code runs against guard pages here, and kernels at every vector width."""

import pytest

from omep.planning.tuning import trial
from tests.compilers.embedded import emulation
from tests.compilers.embedded.doubles import extra_flags
from tests.compilers.embedded.expressions import on_this_cpu


@pytest.fixture(autouse=True)
def guard_pages(monkeypatch):
    monkeypatch.setenv("_OMEP_GUARD_PAGES", "end")


@pytest.fixture(autouse=True)
def asserted_preconditions():
    with extra_flags("-DOMEP_ASSERTS"):
        yield


@pytest.fixture(scope="session")
def neon_runner(tmp_path_factory):
    if emulation.MISSING:
        pytest.skip(emulation.MISSING)
    return emulation.build_runner(tmp_path_factory.mktemp("neon"))


@pytest.fixture
def on_arm(request):
    """Makes sessions that run under emulation, for a named CPU."""
    emulated = []

    def make(proto, cpu="neon", **options):
        runner = request.getfixturevalue("neon_runner")
        emulated.append(emulation.NeonSession(runner, proto, cpu, **options))
        return emulated[-1]

    yield make
    for session in emulated:
        session.close()


@pytest.fixture(params=["16x32", "8x16", "4x32", "portable", "neon"])
def machine(request, monkeypatch, on_arm):
    """Makes sessions: with the lanes and registers of some CPU, or with its very instructions."""

    def make(proto, **options):
        if request.param == "neon":
            return on_arm(proto)
        if request.param == "portable":
            monkeypatch.setenv("OMEP_CPU", "portable")
            # The other machines watch the ends of the tensors.
            monkeypatch.setenv("_OMEP_GUARD_PAGES", "start")
            return on_this_cpu(proto, **options)
        with trial((("geometry", request.param),)):
            return on_this_cpu(proto, **options)

    return make
