import ctypes
import os
import signal
import time
from pathlib import Path

import pytest

from omep import errors
from omep.native import cpu
from omep.native.loader import load_library
from omep.native.platform.host import unsupported_platform
from omep.native.platform.targets import Platform
from omep.native.process import run_tool
from omep.native.toolchain import compile_object, link_library
from tests.provider.processes import finish, start_python

AVX2 = "ssse3 sse4_1 sse4_2 avx avx2 fma f16c bmi1 bmi2"
AVX512 = f"{AVX2} avx512f avx512bw avx512dq avx512vl"


def build(folder, source, flags=(), libc=False):
    folder.mkdir(exist_ok=True)
    (folder / "a.c").write_text(source)
    compile_object(folder / "a.c", folder / "a.o", ["-O2", *flags], 600, libc=libc)
    link_library([folder / "a.o"], folder / "a.so", 600)
    return folder / "a.so"


def test_a_library_finds_libm_in_the_process(tmp_path):
    source = '#include "platform/freestanding.h"\n'
    source += "EXPORT double f(double x) { return __builtin_cbrt(x); }"
    library = load_library(build(tmp_path / "a $b 'ü' 模型", source))
    library.f.restype = ctypes.c_double
    assert library.f(ctypes.c_double(8)) == pytest.approx(2)


@pytest.mark.linux
def test_a_rebuilt_library_is_not_mistaken_for_the_old_one(tmp_path):
    libraries = [load_library(build(tmp_path, f"int f(void) {{ return {n}; }}")) for n in (5, 6)]
    (tmp_path / "a.so").write_bytes(b"")
    assert [library.f() for library in libraries] == [5, 6]


@pytest.mark.linux
def test_a_missing_function_fails_at_load(tmp_path):
    with pytest.raises(errors.CompileError, match="nowhere_defined"):
        load_library(
            build(tmp_path, "int nowhere_defined(void); int f(void) { return nowhere_defined(); }")
        )


@pytest.mark.parametrize(
    ("name", "macro"),
    [
        ("sse2", "__SSE2__"),
        ("avx2-vnni", "__AVXVNNI__"),
        ("avx512-bf16", "__AVX512BF16__"),
        ("neon-dotprod", "__ARM_FEATURE_DOTPROD"),
    ],
)
@pytest.mark.linux
def test_any_host_builds_for_any_cpu(tmp_path, name, macro):
    source = f"#include <stdlib.h>\nint f(void) {{ return {macro}; }}"
    machine = build(tmp_path, source, cpu.named_cpu(name).flags, libc=True).read_bytes()[18]
    assert machine == {"x86_64": 62, "aarch64": 183}[cpu.named_cpu(name).arch]


def test_an_error_has_the_compilers_words(tmp_path):
    with pytest.raises(errors.CompileError, match="undeclared identifier 'oops'"):
        build(tmp_path, "int f(void) { return oops; }")


@pytest.mark.parametrize(
    ("script", "error"),
    [
        ("kill -SEGV $$", errors.CompileError),
        ("kill -KILL $$", errors.CompilerKilledError),
        ("echo 'No space left on device'; exit 1", errors.CacheError),
    ],
)
@pytest.mark.linux
def test_how_a_tool_ended_decides_the_error(script, error, tmp_path):
    with pytest.raises(errors.OmepError) as raised:
        run_tool(["sh", "-c", script], 600, tmp_path)
    assert type(raised.value) is error


def test_a_missing_tool(tmp_path):
    with pytest.raises(errors.CompilerNotFoundError):
        run_tool([tmp_path / "absent"], 1)


def ends_soon(pid_file):
    status = Path("/proc", pid_file.read_text().strip(), "stat")

    def is_running():
        try:
            return status.read_text().split()[2] != "Z"
        except OSError:
            return False

    return soon(lambda: not is_running())


def soon(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@pytest.mark.linux
def test_a_timeout_ends_the_tools_children_too(tmp_path):
    with pytest.raises(errors.CompileTimeoutError):
        run_tool(["sh", "-c", "sleep 600 & echo $! > child; wait"], 1, tmp_path)
    assert ends_soon(tmp_path / "child")


@pytest.mark.parametrize("ending", ["TERM", "KILL"])
@pytest.mark.parametrize(
    "tool", ["echo $$ > pid; %s; exec sleep 90", "sleep 90 & echo $! > pid; %s; wait"]
)
@pytest.mark.linux
def test_a_tool_ends_with_the_process_that_ran_it(tmp_path, ending, tool):
    code = """
        import sys
        from omep.native.process import run_tool
        script, folder = sys.argv[1:]
        last = ["touch", f"{folder}/cleaned up"]
        run_tool(["true"], 600, if_orphaned=["touch", f"{folder}/never"])
        run_tool(["sh", "-c", script], 600, folder, has_children="&" in script, if_orphaned=last)
    """
    script = tool % f"sleep 0.3; kill -{ending} $PPID"
    finish(start_python(code, script, tmp_path), -getattr(signal, f"SIG{ending}"))
    assert ends_soon(tmp_path / "pid")
    assert soon((tmp_path / "cleaned up").exists)
    assert not (tmp_path / "never").exists()


@pytest.mark.linux
def test_compile_jobs_stay_within_the_cpus_that_the_process_may_use():
    usual = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(usual)])
    try:
        assert cpu.usable_cores() == 1
    finally:
        os.sched_setaffinity(0, usual)


def test_a_cpu_may_be_named_in_any_case():
    assert cpu.named_cpu(" AVX2") == cpu.NAMED_CPUS["avx2"]


@pytest.mark.parametrize(
    ("arch", "cpuinfo", "name", "vector_bytes"),
    [
        ("x86_64", "", "sse2", 16),
        ("x86_64", "flags : avx avx2", "sse2", 16),
        ("x86_64", f"flags\t: {AVX2} avx512f", "avx2", 32),
        ("x86_64", f"flags : {AVX2} avx_vnni", "avx2-vnni", 32),
        ("x86_64", f"flags : {AVX512} avx512_vnni avx512_bf16", "avx512-bf16", 64),
        ("x86_64", f"flags : {AVX512}\nflags : {AVX2}", "avx2", 32),
        ("aarch64", "Features : fp asimd asimddp", "neon-dotprod", 16),
    ],
)
def test_features_are_those_that_every_core_has(arch, cpuinfo, name, vector_bytes):
    found = cpu.cpu_from_cpuinfo(arch, cpuinfo)
    assert (found, found.vector_bytes) == (cpu.named_cpu(name), vector_bytes)
    assert cpu.Cpu.from_identity(found.identity) == found


def test_omep_cpu_only_lowers_the_cpu(monkeypatch):
    monkeypatch.setenv("OMEP_CPU", "portable")
    assert cpu.host_cpu().vector_bytes == 16
    monkeypatch.setenv("OMEP_CPU", "neon" if cpu.host_cpu().arch == "x86_64" else "sse2")
    with pytest.raises(errors.OptionError, match="cannot run"):
        cpu.host_cpu()


@pytest.mark.linux
def test_an_unsupported_platform_is_named(monkeypatch):
    assert unsupported_platform() is None
    monkeypatch.setattr(Platform, "host", lambda: Platform("freebsd14", "x86_64"))
    assert "this is freebsd14-x86_64" in unsupported_platform()
