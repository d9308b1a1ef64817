"""Where pickles of wrapped modules look for their class."""

from omep.torch._frontends.wrapper import ONNXMLIRTorch

__all__ = ["ONNXMLIRTorch"]
