"""Every test shares one temporary cache, and none sees the user's own settings."""

import gc
import os
import signal
import sys

import pytest

# ONNX Runtime and its genai package would otherwise report their use over the network.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_configure():
    # Imports and traces make millions of objects that live on, and each full collection visits all.
    gc.set_threshold(50_000)


#: onnx-mlir runs on Linux alone.
collect_ignore = [] if sys.platform == "linux" else ["compilers/onnx_mlir"]


def pytest_runtest_setup(item):
    for mark, system in (("linux", "linux"), ("windows", "win32")):
        if item.get_closest_marker(mark) and sys.platform != system:
            pytest.skip(f"it runs only on {mark.title()}")


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    # The workers of pytest-xdist have folders side by side.
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "omep-cache"
    with pytest.MonkeyPatch.context() as patch:
        from omep.native.cache import open_cache
        from omep.options import OPTION_TABLE
        from tests.shared_kernels import shared_kernels

        # Where onnx-mlir is, and how to call it, is for its tests to read.
        kept = {"compiler_path", "compiler_image"}
        for option in OPTION_TABLE:
            if option.name not in kept:
                patch.delenv(option.variable, raising=False)
        patch.setenv("OMEP_CACHE_DIR", os.environ.get("OMEP_TEST_CACHE", str(folder)))
        with shared_kernels(open_cache(None)):
            yield folder


@pytest.fixture(autouse=True)
def hook_off_for_child_processes():
    """``omep.enable()`` sets the variable for good."""
    os.environ.pop("OMEP_ENABLE", None)


@pytest.fixture
def default_sigint():
    """A job that a shell starts in the background ignores Ctrl-C."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)
