"""Immutable nodes of which equal ones are the same object, so that deep graphs compare at once."""

from __future__ import annotations

import threading
import weakref
from typing import Any

_instances: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
_lock = threading.RLock()


class Interned(type):
    """A metaclass: the same positional arguments give the same instance."""

    def __call__(cls, *arguments: Any) -> Any:
        # By its text, because 0.0 equals -0.0 and NaN equals nothing.
        key = (cls, *(repr(a) if type(a) is float else a for a in arguments))
        with _lock:
            instance = _instances.get(key)
            if instance is None:
                instance = _instances[key] = super().__call__(*arguments)
        return instance
