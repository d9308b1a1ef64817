"""What only Windows does. Under Wine, access lists are kept as Unix modes, and so are coarser."""

import ctypes
import os
import tempfile
import threading
import time

import onnx
import psutil
import pytest

from omep import errors
from omep.native import cpu
from omep.native.cache import open_cache
from omep.native.loader import load_library, load_own_copy
from omep.native.platform import host
from omep.native.platform.locks import try_lock
from omep.native.platform.mappings import mapping_of
from omep.native.platform.windows import access
from omep.native.process import run_tool
from omep.native.toolchain import compile_object, link_library
from omep.provider.external_data import ExternalData
from tests import support
from tests.provider import models
from tests.provider.processes import run_python, start_python

pytestmark = pytest.mark.windows

FEATURES = {*cpu.NAMED_CPUS["avx512-bf16"].features, "avxvnni"}


def build(folder, source, libc=False):
    (folder / "a.c").write_text(source)
    compile_object(folder / "a.c", folder / "a.o", ["-O2"], 600, libc=libc)
    link_library([folder / "a.o"], folder / "a.dll", 600)
    return folder / "a.dll"


def soon(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    source = """
        #include "platform/system.c"
        EXPORT int has(const char *name) { return system_cpu_has(name); }
        EXPORT int cores(void) { return system_physical_cores(); }
        EXPORT int count(void) { static int calls; return ++calls; }
        EXPORT int deep(int n) { volatile char big[200000]; big[0] = n; return big[0]; }
    """
    return build(tmp_path_factory.mktemp("library"), source, libc=True)


def test_python_c_and_numpy_see_the_same_cpu(library):
    from numpy._core._multiarray_umath import __cpu_features__ as of_numpy

    loaded, found = load_library(library), cpu.host_cpu().features
    assert (
        found
        == cpu.cpu_from_cpuinfo(
            "x86_64", "flags: " + " ".join(name for name in FEATURES if loaded.has(name.encode()))
        ).features
    )
    assert ("avx2" in found, "avx512f" in found) == (of_numpy["AVX2"], of_numpy["AVX512_SKX"])
    assert host.physical_cores() == loaded.cores() == psutil.cpu_count(logical=False)


def test_a_frame_of_many_pages_runs_on_a_new_thread(library):
    results = []
    thread = threading.Thread(target=lambda: results.append(load_library(library).deep(7)))
    thread.start()
    thread.join()
    assert results == [7]


def test_each_copy_has_its_own_globals_and_old_copies_go(library, tmp_path):
    (old := tmp_path / f".{'0' * 32}.dll").touch()
    os.utime(old, (0, 0))
    assert [load_own_copy(library, tmp_path).count() for _ in range(3)] == [1, 1, 1]
    assert not old.exists()


def test_an_entry_is_rebuilt_though_its_library_is_loaded(library, tmp_path):
    def fill(folder):
        (folder / "a.dll").write_bytes(library.read_bytes())
        (folder / "note").write_text("sound")

    cache = open_cache(tmp_path)
    with cache.entry("region", "key", fill) as entry:
        ctypes.CDLL(str(entry.folder / "a.dll"))
        (entry.folder / "note").write_text("damaged")
    with cache.entry("region", "key", fill) as entry:
        assert (entry.hit, (entry.folder / "note").read_text()) == (False, "sound")


def share_with_everyone(path):
    rules, descriptor = f"D:P(A;OICI;FA;;;{access.user()})(A;OICI;FA;;;WD)", ctypes.c_void_p()
    parse = ctypes.windll.advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW
    assert parse(rules, 1, ctypes.byref(descriptor), None)
    assert ctypes.windll.advapi32.SetFileSecurityW(str(path), 4, descriptor)


def test_a_record_that_another_user_can_write_is_never_read(tmp_path):
    cache = open_cache(tmp_path)
    cache.write_record("plan", "key", 1)
    share_with_everyone(cache.root / "plan" / "key" / "record.json")
    assert cache.read_record("plan", "key") is None


def test_a_cache_that_another_user_can_write_is_never_read(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "shared").mkdir()
    share_with_everyone(tmp_path / "shared")
    with pytest.warns(errors.OmepWarning, match="another user can write to .*shared"):
        root = open_cache(tmp_path / "shared").root
    assert root.parent == tmp_path.resolve()
    # It was made inside the shared folder, and has inherited nothing.
    (refused,) = (tmp_path / "shared").iterdir()
    assert access.rights_of_others(refused) == access.rights_of_others(root) == 0


@pytest.mark.parametrize(
    ("sid", "is_other"),
    [("S-1-5-32-544", False), ("S-1-15-3-1", False), ("S-1-5-11", True), ("S-1-5-32-545", True)],
)
def test_administrators_and_apps_are_not_other_users(sid, is_other):
    assert access.granted_to_others([(access.user(), 1), (sid, 2)]) == 2 * is_other


def test_locks_are_shared_or_exclusive_and_go_with_their_holder(tmp_path):
    code = """
        import pathlib, sys, time
        from omep.native.platform.locks import try_lock
        with try_lock(pathlib.Path(sys.argv[1]), shared=True) as held:
            print(held, flush=True)
            time.sleep(300)
    """

    def can_lock(shared):
        with try_lock(tmp_path / "lock", shared=shared) as held:
            return held

    with start_python(code, tmp_path / "lock") as holder:
        seen = holder.stdout.readline(), can_lock(True), can_lock(False)
        holder.kill()
    assert seen == ("True\n", True, False)
    assert soon(lambda: can_lock(False))


def test_a_record_is_written_once_its_reader_lets_go(tmp_path):
    cache = open_cache(tmp_path)
    cache.write_record("plan", "key", 1)
    reader = (cache.root / "plan" / "key" / "record.json").open("rb")
    threading.Timer(0.2, reader.close).start()
    cache.write_record("plan", "key", 2)
    assert cache.read_record("plan", "key") == 2


def test_a_tool_ends_with_the_process_that_ran_it(tmp_path):
    code = """
        import sys
        from omep.native.process import run_tool
        tool = "import os, time; open('a', 'w').write(str(os.getpid())); os.rename('a', 'pid')"
        run_tool([sys.executable, "-c", tool + "; time.sleep(300)"], 600, sys.argv[1])
    """
    with start_python(code, tmp_path) as parent:
        has_started = soon((tmp_path / "pid").exists)
        parent.kill()
    assert has_started
    assert soon(lambda: int((tmp_path / "pid").read_text()) not in psutil.pids())


@pytest.mark.parametrize(
    ("status", "error", "words"),
    [(0xC0000005, errors.CompileError, "crashed"), (1, errors.CompilerKilledError, "killed")],
)
def test_how_a_tool_ended_decides_the_error(status, error, words):
    with pytest.raises(errors.OmepError, match=words) as raised:
        run_tool(["cmd", "/c", f"exit {ctypes.c_int32(status).value}"], 600)
    assert type(raised.value) is error


def test_the_provider_loads_from_a_cache_of_any_name(tmp_path):
    run_python(
        "from omep.provider import plugin; plugin.register()", OMEP_CACHE_DIR=tmp_path / "模型 ü"
    )


def test_a_model_and_its_weights_may_have_any_name(tmp_path, monkeypatch):
    (folder := tmp_path / "模型 ü").mkdir()
    model = models.classifier()
    onnx.external_data_helper.convert_model_to_external_data(model, location="ü.data")
    monkeypatch.chdir(folder)
    onnx.save(model, "model.onnx")
    monkeypatch.chdir(tmp_path)
    mapped, usual = [], ExternalData.tensor

    def note(*arguments, **options):
        mapped.append(mapping_of(weight := usual(*arguments, **options)).path)
        return weight

    monkeypatch.setattr(ExternalData, "tensor", note)
    models.check(support.compiled_session(folder / "MODEL.onnx"))
    assert set(mapped) == {(folder / "ü.data").resolve()}
