"""Users, and what a file's access list lets them do."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Iterator
from ctypes import byref, c_void_p
from pathlib import Path

from omep.native.platform.windows import api

_OWNER_AND_LIST = 0x1 | 0x4
_FILE_OBJECT = _TOKEN_USER = 1
_THIS_PROCESS_TOKEN = -4
_INHERIT_ONLY = 0x8
#: The types of entry that allow: plainly, and on a condition.
_ALLOWING = (0, 9)
ALL_RIGHTS = 0xFFFFFFFF
#: SYSTEM, Administrators, whoever owns the file, and TrustedInstaller, which owns ``C:\``.
_TRUSTED = (
    "S-1-5-18",
    "S-1-5-32-544",
    "S-1-3-4",
    "S-1-5-80-956008885-3418522649-1831038044-1853292631-2271478464",
)
#: Apps and their capabilities. An app also needs its user to have the right.
_APPS = "S-1-15-"


def _text_of(sid: int | None) -> str:
    text = ctypes.c_wchar_p()
    api.checked("advapi32", "ConvertSidToStringSidW", "i:pp", sid, byref(text))
    try:
        return str(text.value)
    finally:
        api.free(text)


@functools.cache
def user() -> str:
    """The identifier of the user who runs this process."""
    found, size = (c_void_p * 32)(), ctypes.c_uint32()
    request = _THIS_PROCESS_TOKEN, _TOKEN_USER, found, ctypes.sizeof(found), byref(size)
    api.checked("advapi32", "GetTokenInformation", "i:pipup", *request)
    return _text_of(found[0])


def _allowed(access_list: int) -> Iterator[tuple[str, int]]:
    (count,) = struct.unpack("<4xH", ctypes.string_at(access_list, 6))
    entry = access_list + 8
    for _ in range(count):
        kind, flags, size, rights = struct.unpack("<BBHI", ctypes.string_at(entry, 8))
        if kind in _ALLOWING and not flags & _INHERIT_ONLY:
            yield _text_of(entry + 8), rights
        entry += size


def rights_of_others(path: Path) -> int:
    """All that any other user is allowed. An owner can allow itself anything."""
    owner, access_list, descriptor = c_void_p(), c_void_p(), c_void_p()
    places = byref(owner), None, byref(access_list), None, byref(descriptor)
    read = api.function("advapi32", "GetNamedSecurityInfoW", "u:wiuppppp")
    if code := read(str(path), _FILE_OBJECT, _OWNER_AND_LIST, *places):
        raise api.error(code)
    try:
        if not (owner.value and access_list.value):  # As on FAT, which has no users.
            return ALL_RIGHTS
        return granted_to_others(
            [(_text_of(owner.value), ALL_RIGHTS), *_allowed(access_list.value)]
        )
    finally:
        api.free(descriptor)


def granted_to_others(grants: list[tuple[str, int]]) -> int:
    total = 0
    for sid, rights in grants:
        if sid not in _TRUSTED and not sid.startswith(_APPS) and sid != user():
            total |= rights
    return total


def make_folder(folder: Path, rules: str) -> None:
    """With the access list that ``rules`` gives in SDDL."""
    descriptor = c_void_p()
    parse = "ConvertStringSecurityDescriptorToSecurityDescriptorW"
    api.checked("advapi32", parse, "i:wupp", rules, 1, byref(descriptor), None)
    try:
        attributes = struct.pack("<3Q", 24, descriptor.value, False)
        api.checked("kernel32", "CreateDirectoryW", "i:wp", str(folder), attributes)
    finally:
        api.free(descriptor)
