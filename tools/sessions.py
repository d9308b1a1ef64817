"""How the checking tools set up their sessions."""

import contextlib
import os
from unittest import mock

import onnxruntime


def settings(threads=1, optimize=True, *, spins=False):
    """With ``spins``, idle threads spin within a run as they do by default, but not after it."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    if spins:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    else:
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


@contextlib.contextmanager
def guard_pages(side):
    """In sessions made in the block, each tensor's `start` or `end` touches a forbidden page."""
    with mock.patch.dict(os.environ, _OMEP_GUARD_PAGES=side):
        yield
