"""The OnnxMlirProvider for ONNX Runtime.

The preload hook imports this package as Python starts, so it loads nothing until it is used.
"""

from omep._version import __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from omep.session.inference_session import InferenceSession

__all__ = ["InferenceSession", "__version__", "enable"]


def enable() -> None:
    """Make the name "OnnxMlirProvider" work in stock onnxruntime, here and in worker processes.

    It is safe to call twice. If the provider cannot load, it warns once and sessions use the CPU.
    """
    from omep.session.preload import hook

    hook.enable()


def __getattr__(name: str) -> object:
    if name == "InferenceSession":
        from omep.session.inference_session import InferenceSession

        return InferenceSession
    raise AttributeError(f"module 'omep' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
