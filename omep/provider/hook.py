"""The path by which the omep.pth of earlier installs finds the preload hook."""

from omep.session.preload.hook import install

__all__ = ["install"]
