"""Libraries for Windows and macOS, built on any host, and read by other people's parsers."""

import re
from pathlib import Path

import numpy as np
import pefile
import pytest
import ziglang
from macholib.MachO import MachO
from macholib.SymbolTable import SymbolTable

from omep.compilers.embedded.compiler import EmbeddedCompiler
from omep.errors import OptionError
from omep.graph.onnx_io import from_model
from omep.native import platform as platform_package
from omep.native.cpu import named_cpu
from omep.native.platform.targets import Platform
from omep.native.toolchain import compile_object, link_library
from omep.options import parse_options
from omep.provider import abi, library
from tests import support
from tests.support import node, tensor

WINDOWS, MACOS = Platform("windows", "x86_64"), Platform("macos", "aarch64")
OWN = Path(platform_package.__file__).with_name("windows")
LIBC = Path(ziglang.__file__).parent / "lib" / "libc"
PLUGIN = {"CreateEpFactories", "ReleaseEpFactory"}
REGION = {"omep_region_abi", "omep_region_prepare", "omep_region_run"}

on_both = pytest.mark.parametrize("platform", [WINDOWS, MACOS], ids=lambda one: one.name)


def exports_of(path):
    """Having checked that it needs only the system's own libraries."""
    return {".dll": _exports_of_dll, ".dylib": _exports_of_dylib}[path.suffix](path)


def _exports_of_dll(path):
    dll = pefile.PE(data=path.read_bytes())
    assert (dll.is_dll(), dll.FILE_HEADER.Machine) == (True, 0x8664)
    assert {one.dll for one in dll.DIRECTORY_ENTRY_IMPORT} <= {
        b"kernel32.dll",
        b"ntdll.dll",
        b"ucrtbase.dll",
    }
    symbols = {one.name.decode(): one.address for one in dll.DIRECTORY_ENTRY_EXPORT.symbols}
    # ONNX Runtime's exceptions unwind through these frames.
    unwound = {one.struct.BeginAddress for one in dll.DIRECTORY_ENTRY_EXCEPTION}
    assert symbols.get("CreateEpFactories", symbols.get("omep_region_prepare")) in unwound
    return set(symbols)


def _exports_of_dylib(path):
    dylib = MachO(str(path))
    (header,) = dylib.headers
    assert (header.filetype, header.header.cputype) == ("dylib", 0x100000C)
    assert [name for *_, name in header.walkRelocatables()] == ["/usr/lib/libSystem.B.dylib"]
    assert "LC_CODE_SIGNATURE" in {command.get_cmd_name() for command, *_ in header.commands}
    names = {name.decode()[1:] for _, name in SymbolTable(dylib).extdefsyms}
    return names - {"__dso_handle", "_mh_dylib_header"}


@on_both
def test_a_region_that_calls_all_of_libm_links(tmp_path, platform):
    both = ["Floor", "Ceil", "Round", "Sqrt", "Sin", "Cos", "Tan"]
    functions = [
        *both,
        "Erf",
        "Asin",
        "Acos",
        "Atan",
        "Sinh",
        "Cosh",
        "Asinh",
        "Acosh",
        "Atanh",
    ]
    nodes = [node("MatMul", "x w", "float"), node("Cast", "float", "double", to=11)]
    for x, op_types in (("float", both), ("double", functions)):
        terms = [node(op_type, [x], [x + op_type]) for op_type in op_types]
        terms += [node("Pow", [x, x], [x + "Pow"]), node("Mod", [x, x], [x + "Mod"], fmod=1)]
        nodes += [*terms, node("Sum", [term.output[0] for term in terms], [x + "Sum"])]
    outputs = [tensor("floatSum", ["n", 8]), tensor("doubleSum", ["n", 8], np.float64)]
    graph = from_model(support.model(nodes, {"x": ["n", 8]}, outputs, {"w": support.random(8, 8)}))
    compiler = EmbeddedCompiler(parse_options({}), named_cpu("portable", platform))
    assert not compiler.survey(graph).refusals
    assert exports_of(tmp_path / compiler.compile(graph, tmp_path, 600).library) == REGION


@on_both
def test_the_shim_links(tmp_path, platform):
    flags = [*named_cpu("portable", platform).flags, *library._FLAGS, "-O0", "-Werror"]
    compile_object(library._SOURCES / "shim.c", tmp_path / "shim.o", flags, 600, libc=True)
    output = tmp_path / f"shim{platform.library_suffix}"
    link_library([tmp_path / "shim.o"], output, 600, platform=platform)
    assert exports_of(output) == PLUGIN | set(abi._SIGNATURES)


@on_both
def test_the_provider_library_links(tmp_path, platform):
    assert exports_of(library.build_standalone(tmp_path, platform)) == PLUGIN


def test_windows_exports_all_that_may_be_imported():
    """By mingw-w64's lists of what each library of the real system has."""
    blocks = re.split(r"^(\w+)\.dll:", (OWN / "imports.txt").read_text(), flags=re.MULTILINE)[1:]
    assert len(blocks) == 6
    for name, wanted in zip(blocks[::2], blocks[1::2], strict=True):
        lists = [*(LIBC / "mingw" / "lib-common").glob(f"{name}*.def*")]
        assert set(wanted.split()) <= set(re.findall(r"\w+", "".join(p.read_text() for p in lists)))


def test_the_declarations_of_kernel32_match_its_header(tmp_path):
    ours = (OWN / "kernel32.h").read_text()
    checks = [f"{name} == (int){name[4:]}" for name in re.findall(r"(WIN_\w+) =", ours)]
    checks.append("sizeof(found_file) == sizeof(WIN32_FIND_DATAW)")
    checks.append("offsetof(found_file, name) == offsetof(WIN32_FIND_DATAW, cFileName)")
    # A call with another count of arguments is an error.
    for name, parameters in re.findall(r"^IMPORT [^(]*?(\w+)\(([^;]*)\);", ours, re.MULTILINE):
        zeros = "" if parameters == "void" else ", ".join("0" * (parameters.count(",") + 1))
        checks.append(f"sizeof {name}({zeros}) == sizeof our_{name}({zeros})")
        ours = ours.replace(f"{name}(", f"our_{name}(", 1)
    assert len(checks) > 50
    lines = ["#define WIN32_LEAN_AND_MEAN", "#include <windows.h>", '#include "platform/system.h"']
    lines += [ours, *(f'_Static_assert({check}, "");' for check in checks)]
    (tmp_path / "check.c").write_text("\n".join(lines))
    flags = named_cpu("portable", WINDOWS).flags
    compile_object(tmp_path / "check.c", tmp_path / "check.o", flags, 600, libc=True)


@pytest.mark.parametrize(
    ("name", "platform"),
    [("Windows-x86_64", WINDOWS), ("win-x64", WINDOWS), ("darwin/arm64", MACOS)],
)
def test_a_target_has_its_usual_names(name, platform):
    assert Platform.parse(name) == platform


def test_a_target_or_cpu_that_does_not_exist_is_named():
    with pytest.raises(OptionError, match=r"'windows-aarch64'.* macos-aarch64"):
        Platform.parse("windows-aarch64")
    with pytest.raises(OptionError, match="avx2 is no CPU of macos-aarch64"):
        named_cpu("avx2", MACOS)
