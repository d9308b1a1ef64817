"""Compiled code on disk: content-keyed, checksummed, bounded, and safe between processes.

An entry's slot, ``KIND/KEY``, holds its ``data`` folder and two locks. Users share ``use.lock``,
which keeps eviction away; ``build.lock`` lets one process build while the others wait. The
kernel drops both when their holder dies, and ``data`` appears by one rename.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import stat
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs

from omep.errors import CacheError, OmepWarning, OptionError
from omep.files import replacing
from omep.hashing import digest, file_digest
from omep.native.platform import folders
from omep.native.platform.locks import move_unless_locked, try_lock
from omep.native.process import POLL_SECONDS, raise_if_cancelled

__all__ = ["Cache", "Entry", "digest", "open_cache"]

_DEFAULT_LIMIT_MB = 4096
_SEAL = ".checksums.json"
_RECORD = "record.json"
#: A session may still read an entry's files for a while after it has let go of the lock.
_GRACE_SECONDS = 600
_TRIM_INTERVAL_SECONDS = 60
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)
_warned: set[Path | None] = set()


@dataclass(frozen=True)
class Entry:
    folder: Path
    hit: bool


@dataclass(frozen=True)
class Slot:
    path: Path
    size: int
    last_used: float

    @property
    def kind(self) -> str:
        return self.path.parent.name


@dataclass(frozen=True)
class Cache:
    root: Path
    limit: int
    #: The user's own cache, where it can be read but not written.
    read_only_root: Path | None = None
    #: Why ``root`` is not the folder that the user meant.
    note: str | None = None

    @contextlib.contextmanager
    def entry(self, kind: str, key: str, build: Callable[[Path], None]) -> Iterator[Entry]:
        """A sound entry, which ``build`` makes in an empty folder if there is none."""
        if self.read_only_root and _is_sound(data := self.read_only_root / kind / key / "data"):
            yield Entry(data, hit=True)
            return
        slot = self.root / kind / key
        with contextlib.ExitStack() as held:
            with self._disk_errors():
                held.enter_context(_lock(slot / "use.lock", shared=True))
                hit = _is_sound(slot / "data")
                if not hit:
                    with _lock(slot / "build.lock"):
                        hit = _is_sound(slot / "data")
                        if not hit:
                            _publish(slot, build)
                os.utime(slot)
            if not hit:
                self._trim_now_and_then()
            yield Entry(slot / "data", hit)

    def has(self, kind: str, key: str) -> bool:
        return any((root / kind / key / "data").is_dir() for root in self._roots())

    def has_kind(self, kind: str) -> bool:
        return any((root / kind).is_dir() for root in self._roots())

    def read_record(self, kind: str, key: str) -> Any:
        """What ``write_record`` last stored, or ``None`` if that is gone or damaged."""
        for root in self._roots():
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                path = root / kind / key / _RECORD
                if folders.others_can_write(path):
                    continue
                record = json.loads(path.read_bytes())
                if record["checksum"] == digest(json.dumps(record["value"])):
                    with contextlib.suppress(OSError):
                        os.utime(root / kind / key)
                    return record["value"]
        return None

    def write_record(self, kind: str, key: str, value: Any) -> None:
        """Store a small JSON value in place of the last one."""
        slot = self.root / kind / key
        text = json.dumps({"checksum": digest(json.dumps(value)), "value": value})

        def write() -> None:
            with replacing(slot / _RECORD) as partial:
                partial.write_text(text, "utf-8")
                partial.chmod(0o600)

        with self._disk_errors(), _lock(slot / "use.lock", shared=True):
            folders.patiently(write)
        self._trim_now_and_then()

    def slots(self) -> list[Slot]:
        found = []
        for path in self.root.glob("*/*/"):
            with contextlib.suppress(OSError):
                size = sum(file.lstat().st_size for file in path.rglob("*"))
                found.append(Slot(path, size, path.stat().st_mtime))
        return found

    def remove(self, slot: Slot) -> bool:
        """Remove an entry unless somebody is using it."""
        doomed = slot.path.with_name(f"removed-{os.urandom(8).hex()}")
        try:
            if not move_unless_locked(slot.path / "use.lock", doomed):
                return False
        except OSError:
            return False
        shutil.rmtree(doomed, ignore_errors=True)
        return True

    def trim(self, grace: float = _GRACE_SECONDS) -> None:
        """Remove the entries that were used longest ago, until the rest fit the limit."""
        slots = sorted(self.slots(), key=lambda slot: slot.last_used)
        excess = sum(slot.size for slot in slots) - self.limit
        for slot in slots:
            if excess <= 0 or slot.last_used > time.time() - grace:
                break
            # Tuning results are tiny, and nothing rebuilds them.
            if slot.kind != "tuning" and self.remove(slot):
                excess -= slot.size

    def _trim_now_and_then(self) -> None:
        stamp = self.root / "trimmed"
        with contextlib.suppress(OSError):
            if not stamp.exists() or time.time() - stamp.stat().st_mtime > _TRIM_INTERVAL_SECONDS:
                stamp.touch()
                self.trim()

    def _roots(self) -> list[Path]:
        return [root for root in (self.root, self.read_only_root) if root]

    @contextlib.contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _DISK_ERRORS and not isinstance(error, PermissionError):
                raise
            message = f"cannot write to the cache in {self.root} ({error.strerror})"
            raise CacheError(f"{message}; free some space, or set cache_dir") from error


@contextlib.contextmanager
def _lock(path: Path, *, shared: bool = False) -> Iterator[None]:
    while True:
        with try_lock(path, shared=shared) as held:
            if held:
                yield
                return
        raise_if_cancelled()
        time.sleep(POLL_SECONDS)


def _publish(slot: Path, build: Callable[[Path], None]) -> None:
    for leftover in (slot / "data", *slot.glob("partial-*")):
        shutil.rmtree(leftover, ignore_errors=True)
    if (slot / "data").exists():
        # Windows lets a library that is loaded be moved, but not deleted.
        aside = Path(tempfile.mkdtemp(prefix="partial-", dir=slot))
        for path in (slot / "data").iterdir():
            path.rename(aside / path.name)
        (slot / "data").rmdir()
    staging = Path(tempfile.mkdtemp(prefix="partial-", dir=slot))
    try:
        build(staging)
        checksums = {}
        for path in staging.rglob("*"):
            if path.is_file():
                path.chmod(stat.S_IMODE(path.stat().st_mode) & 0o700)
                checksums[str(path.relative_to(staging))] = file_digest(path)
        (staging / _SEAL).write_text(json.dumps(checksums), "utf-8")
        folders.patiently(lambda: staging.rename(slot / "data"))
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _is_sound(data: Path) -> bool:
    try:
        checksums = json.loads((data / _SEAL).read_bytes())
        paths = [data, *(data / name for name in checksums)]
        if not checksums or any(folders.others_can_write(path) for path in paths):
            return False
        return all(file_digest(data / name) == value for name, value in checksums.items())
    except (OSError, ValueError, TypeError, AttributeError):
        return False


def _limit() -> int:
    text = os.environ.get("OMEP_CACHE_LIMIT_MB", "").strip() or str(_DEFAULT_LIMIT_MB)
    if not text.isdecimal():
        raise OptionError(f"OMEP_CACHE_LIMIT_MB must be a whole number, not {text!r}.")
    return int(text) << 20


def _home_cache() -> Path | None:
    """``None`` for a user with no home, as in a container that runs under an arbitrary id."""
    try:
        folder = Path(platformdirs.user_cache_dir("omep", appauthor=False))
    except (RuntimeError, KeyError):
        return None
    return folder if folder.is_absolute() else None


def _candidates(preferred: Path | None, name: str) -> Iterator[Path]:
    if preferred:
        yield preferred / name
    yield from (shared / f"omep-{name}" for shared in folders.temporary_folders())


def open_cache(folder: Path | None) -> Cache:
    """The cache in ``folder``, or else in the first temporary folder that will do."""
    asked = folder or os.environ.get("OMEP_CACHE_DIR")
    preferred = Path(asked) if asked else _home_cache()
    problems = [] if preferred else ["the home folder (this user has none)"]
    read_only_root = None
    for candidate in _candidates(preferred, f"v1-user{folders.user_id()}"):
        try:
            root = Path(os.path.realpath(candidate.parent), candidate.name)
            folders.make_private(root)
            problem = folders.why_not_loadable(root)
            if problem is None and (problem := folders.why_not_writable(root)):
                read_only_root = read_only_root or root
            if problem is None:
                # Some network file systems have no locks.
                with _lock(root / "probe.lock", shared=True):
                    pass
        except OSError as error:
            problem = error.strerror
        if problem is not None:
            problems.append(f"{candidate.parent} ({problem})")
            continue
        note = f"omep cannot keep its cache in {problems[0]}, so uses {root}" if problems else None
        if note and asked and preferred not in _warned:
            _warned.add(preferred)
            warnings.warn(note, OmepWarning, stacklevel=2)
        return Cache(root, _limit(), read_only_root, note)
    if read_only_root:
        return Cache(read_only_root, _limit(), read_only_root, "omep's cache is read-only")
    raise CacheError(f"no folder can hold compiled code: tried {', '.join(problems)}")
