"""Calls into the system's libraries."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

#: The letters of a signature.
_TYPES = {
    "i": ctypes.c_int,
    "u": ctypes.c_uint32,
    "z": ctypes.c_size_t,
    "p": ctypes.c_void_p,
    "w": ctypes.c_wchar_p,
}


@functools.cache
def function(library: str, name: str, signature: str) -> Callable[..., Any]:
    """The signature "p:wu" returns a pointer, and takes a wide string and a DWORD."""
    result, parameters = signature.split(":")
    types = (_TYPES[letter] for letter in result + parameters)
    prototype = ctypes.CFUNCTYPE(*types, use_last_error=True)
    return prototype((name, ctypes.CDLL(f"{library}.dll")))


def checked(library: str, name: str, signature: str, *arguments: object) -> Any:
    """Call a function that returns zero if it fails."""
    if not (result := function(library, name, signature)(*arguments)):
        raise error()
    return result


def error(code: int | None = None) -> OSError:
    """For a code; by default, for the last call's."""
    if sys.platform == "win32":
        return ctypes.WinError(ctypes.get_last_error() if code is None else code)
    raise NotImplementedError


def handle_of(descriptor: int) -> int:
    if sys.platform == "win32":
        import msvcrt

        return msvcrt.get_osfhandle(descriptor)
    raise NotImplementedError


def close(handle: int) -> None:
    function("kernel32", "CloseHandle", "i:p")(handle)


def free(memory: object) -> None:
    """What a function of the system has allocated for its caller."""
    function("kernel32", "LocalFree", "p:p")(memory)
