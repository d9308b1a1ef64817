"""The OnnxMlirProvider for ONNX Runtime.

The preload hook imports this package as Python starts, so it loads nothing until it is used.
"""

from omep._forks import HoldForks as _HoldForks
from omep._version import __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from omep.report import Report
    from omep.session.inference_session import InferenceSession

__all__ = ["InferenceSession", "__version__", "enable", "report_of"]


def enable() -> None:
    """Make the name "OnnxMlirProvider" work in stock onnxruntime and onnxruntime-genai.

    It holds here and in worker processes, and is safe to call twice. If the provider cannot load,
    it warns once and sessions use the CPU.
    """
    with _HoldForks():
        from omep.session.preload import hook

        hook.enable()


def report_of(session: object) -> "Report":
    """What omep compiled in any session of ONNX Runtime's, or in a model of onnxruntime-genai."""
    with _HoldForks():
        from omep.session import reports

    return reports.report_of(session)


def __getattr__(name: str) -> object:
    if name == "InferenceSession":
        with _HoldForks():
            from omep.session.inference_session import InferenceSession

        return InferenceSession
    raise AttributeError(f"module 'omep' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
