"""Sessions: the subclass, the patch of ONNX Runtime's own class, pickling and the preload hook.

The hook is imported as Python starts, so this package loads nothing by itself.
"""

from omep._forks import HoldForks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from omep.session.inference_session import InferenceSession

__all__ = ["InferenceSession"]


def __getattr__(name: str) -> object:
    # Pickled sessions name the class by this path.
    if name == "InferenceSession":
        with HoldForks():
            from omep.session.inference_session import InferenceSession

        return InferenceSession
    raise AttributeError(f"module 'omep.session' has no attribute {name!r}")
