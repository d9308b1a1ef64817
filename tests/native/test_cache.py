import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import pytest

from omep.errors import CacheError, OmepWarning
from omep.native import cache as cache_module
from omep.native.cache import open_cache

READ_ONLY, NO_EXEC = (getattr(os, name, 0) for name in ("ST_RDONLY", "ST_NOEXEC"))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Its fallback is a folder of the test's own."""
    (tmp_path / "temporary").mkdir(mode=0o700)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    return open_cache(tmp_path / "cache")


def build(folder):
    (folder / "library").write_bytes(b"code" * 10_000)


def is_hit(cache, key="key"):
    with cache.entry("region", key, build) as entry:
        assert (entry.folder / "library").read_bytes() == b"code" * 10_000
        return entry.hit


def start_builder(cache, body):
    script = f"""
import os, pathlib, sys, time
from omep.native.cache import open_cache
def build(folder):
    (folder / "library").write_bytes(b"code" * 10_000)
    {body}
with open_cache(pathlib.Path(sys.argv[1])).entry("region", "key", build) as entry:
    print(entry.hit)
"""
    command = [sys.executable, "-c", script, cache.root.parent]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


@pytest.mark.linux
def test_an_entry_is_built_once_and_is_private_whatever_the_umask(tmp_path):
    usual = os.umask(0)
    try:
        cache = open_cache(tmp_path / "new" / "cache")
        assert [is_hit(cache), is_hit(cache)] == [False, True]
    finally:
        os.umask(usual)
    assert cache.root.parent == tmp_path / "new" / "cache"
    assert cache.root.stat().st_mode & 0o777 == 0o700


def _give_away(path):
    if os.geteuid() != 0:
        pytest.skip("only root can give a file to another user")
    os.chown(path, 12345, 12345)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: os.truncate(path, 100),
        lambda path: path.write_bytes(b"cods" * 10_000),
        lambda path: path.unlink(),
        lambda path: path.with_name(".checksums.json").write_text("{"),
        lambda path: path.with_name(".checksums.json").write_text("{}"),
        lambda path: path.chmod(0o666),
        lambda path: path.parent.chmod(0o777),
        _give_away,
    ],
)
@pytest.mark.linux
def test_a_damaged_or_exposed_entry_is_rebuilt(cache, damage):
    is_hit(cache)
    damage(cache.root / "region" / "key" / "data" / "library")
    assert [is_hit(cache), is_hit(cache)] == [False, True]


def test_eight_processes_build_an_entry_once(cache):
    builders = [start_builder(cache, "time.sleep(0.3)") for _ in range(8)]
    assert sorted(one.communicate()[0].strip() for one in builders) == ["False"] + ["True"] * 7


def test_a_kill_in_the_middle_leaves_no_entry_and_no_lock(cache):
    assert start_builder(cache, "os.kill(os.getpid(), 9)").communicate()[0] == ""
    assert list(cache.root.glob("region/key/partial-*"))
    assert not is_hit(cache)
    assert not list(cache.root.glob("region/key/partial-*"))


@pytest.mark.linux
def test_a_disk_that_fills_is_one_clear_error(cache):
    def fill(folder):
        (folder / "library").symlink_to("/dev/full")
        build(folder)

    with pytest.raises(CacheError, match="No space left"), cache.entry("region", "key", fill):
        pass
    assert not is_hit(cache)


def test_the_oldest_entries_go_first_but_not_those_in_use_or_tuned(cache):
    cache.write_record("tuning", "tuned", 1)
    for key in ("held", "old", "new"):
        is_hit(cache, key)
    with cache.entry("region", "held", build):
        for age, slot in enumerate(["tuning/tuned", "region/held", "region/old", "region/new"]):
            os.utime(cache.root / slot, (age, age))
        replace(cache, limit=120_000).trim()
    assert {slot.path.name for slot in cache.slots()} == {"tuned", "held", "new"}


def test_a_damaged_record_is_no_record(cache):
    cache.write_record("plan", "key", {"nodes": [1, 2]})
    assert cache.read_record("plan", "key") == {"nodes": [1, 2]}
    path = cache.root / "plan" / "key" / "record.json"
    path.write_text(path.read_text().replace("[1, 2]", "[1, 3]"))
    assert cache.read_record("plan", "key") is None


def _disk_double(monkeypatch, cache, **facts):
    """Root can write anywhere, and a test cannot mount: the system's answers are doubled."""
    real_statvfs, real_access = os.statvfs, os.access
    disk = SimpleNamespace(**{"f_flag": 0, "f_blocks": 9, "f_bavail": 10**9, "f_frsize": 1} | facts)
    writable = not disk.f_flag & READ_ONLY
    monkeypatch.setattr(os, "statvfs", lambda p: disk if p == cache.root else real_statvfs(p))
    monkeypatch.setattr(
        os, "access", lambda p, m: writable if p == cache.root else real_access(p, m)
    )


@pytest.mark.parametrize(
    ("facts", "words", "still_read"),
    [
        ({"f_flag": READ_ONLY}, "read-only", True),
        ({"f_bavail": 0}, "full", True),
        ({"f_flag": NO_EXEC}, "noexec", False),
    ],
)
@pytest.mark.linux
def test_an_unfit_disk_gives_way_to_a_temporary_folder(
    cache, monkeypatch, facts, words, still_read
):
    is_hit(cache)
    _disk_double(monkeypatch, cache, **facts)
    with pytest.warns(OmepWarning, match=words):
        other = open_cache(cache.root.parent)
    assert other.root.parent.name == "temporary"
    assert [is_hit(other), is_hit(other, "new"), is_hit(other, "new")] == [still_read, False, True]


@pytest.mark.parametrize("exposed", ["root", "parent"])
@pytest.mark.linux
def test_a_folder_that_another_user_can_write_is_never_read(cache, exposed):
    is_hit(cache)
    (cache.root if exposed == "root" else cache.root.parent).chmod(0o777)
    with pytest.warns(OmepWarning, match="another user"):
        assert not is_hit(open_cache(cache.root.parent))


@pytest.mark.linux
def test_a_sticky_shared_folder_will_do(cache):
    cache.root.parent.chmod(0o1777)
    assert open_cache(cache.root.parent).root == cache.root


@pytest.mark.linux
def test_a_home_that_cannot_hold_a_cache_is_no_error(cache, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.delenv("OMEP_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert open_cache(None).root.parent.name == "temporary"
    monkeypatch.setattr(cache_module, "_candidates", lambda folder, name: [folder / name])
    with pytest.raises(CacheError, match="no folder can hold"):
        open_cache(None)


@pytest.mark.linux
def test_a_user_with_no_home_gets_a_temporary_folder(cache, monkeypatch):
    for name in ("OMEP_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", lambda uid: {}[uid])
    found = open_cache(None)
    assert (found.root.parent.name, is_hit(found)) == ("temporary", False)
    assert "this user has none" in found.note
