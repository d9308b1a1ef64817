"""ONNX Runtime's session, with the provider by default and a report."""

from __future__ import annotations

import onnxruntime

from omep.provider.sessions import patch_onnxruntime, report_of
from omep.report import Report

patch_onnxruntime()


class InferenceSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    """``onnxruntime.InferenceSession``, whose ``providers`` default to this one, then the CPU's."""

    _omep_by_default = True

    def report(self) -> Report:
        """Each compiled region, and the reason for every node that is left on ONNX Runtime."""
        return report_of(self)
