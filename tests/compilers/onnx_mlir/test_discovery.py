"""Finding and calling the compiler, against doubles of it and of the container engines."""

import os
import subprocess
import sys

import numpy as np
import pytest

import omep
from omep.compilers.onnx_mlir.compiler import OnnxMlirCompiler
from omep.compilers.onnx_mlir.discovery import INSTALL_GUIDE, find_onnx_mlir
from omep.compilers.onnx_mlir.flags import parse_flags, with_defaults
from omep.errors import CompilerNotFoundError, CompileTimeoutError, OptionError
from omep.native.cpu import Cpu, named_cpu
from omep.options import parse_options
from tests.support import PROVIDER, assert_matches_ort, model, node, provider_session, random

NEGATE = model([node("Neg", "x", "y")], {"x": ["n"]}, "y")
FEED = {"x": random(5)}


def find(**options):
    return find_onnx_mlir(parse_options(options))


def test_it_is_found_as_a_file_in_a_folder_and_on_path(double, monkeypatch):
    for given in (double.path, double.path.parent, double.path.parent.parent):
        assert find(compiler_path=str(given)).location == str(double.path)
    monkeypatch.setenv("PATH", str(double.path.parent))
    assert find().location == str(double.path)
    assert (find().version, find().host_cpu) == ("onnx-mlir version 0.0-double", "doublecpu")


@pytest.mark.parametrize(
    ("options", "looked"),
    [
        ({}, "no onnx-mlir on PATH .*empty"),
        ({"compiler_path": "/no/such/onnx-mlir"}, "omep tried /no/such/onnx-mlir"),
        ({"compiler_image": "some/image"}, "neither docker nor podman"),
    ],
)
def test_a_missing_compiler_is_an_error_even_with_fallback(double, monkeypatch, options, looked):
    monkeypatch.setenv("PATH", str(double.cache / "empty"))
    providers = [(PROVIDER, {"compiler": "onnx-mlir", "on_error": "fallback", **options})]
    with pytest.raises(CompilerNotFoundError, match=looked) as raised:
        omep.InferenceSession(NEGATE.SerializeToString(), providers=providers)
    assert INSTALL_GUIDE in str(raised.value)


def test_a_wrong_compiler_path_does_not_fall_back_to_path(double, monkeypatch):
    monkeypatch.setenv("PATH", str(double.path.parent))
    with pytest.raises(CompilerNotFoundError):
        find(compiler_path=str(double.cache))


@pytest.mark.parametrize(("body", "words"), [("echo hello", "is not onnx-mlir"), ("exit 3", "run")])
def test_another_program_is_not_taken_for_it(double, body, words):
    double.path.write_text(f"#!/bin/sh\n{body}\n")
    with pytest.raises(CompilerNotFoundError, match=words):
        OnnxMlirCompiler(parse_options(double.options))


def test_a_warm_start_does_not_import_onnx(double):
    script = (
        "import sys, omep.options as o, omep.compilers.onnx_mlir.compiler as c;"
        "c.OnnxMlirCompiler(o.parse_options({'compiler_path': sys.argv[1]})).identity();"
        "sys.exit('onnx' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, double.path], check=True)


@pytest.mark.parametrize(
    ("cpu", "name", "target"),
    [
        (named_cpu("avx512-bf16"), "znver4", ["--march=x86-64", "--mcpu=x86-64-v4"]),
        (named_cpu("avx2"), "znver4", ["--march=x86-64", "--mcpu=x86-64-v3"]),
        (named_cpu("sse2"), "znver4", ["--march=x86-64", "--mcpu=x86-64"]),
        (named_cpu("neon"), "neoverse-v2", ["--march=aarch64", "--mcpu=generic"]),
        (Cpu("s390x"), "z16", ["--march=z16"]),
        (Cpu("ppc64le"), "pwr10", ["--mcpu=pwr10"]),
    ],
)
def test_default_flags_name_the_cpus_level(cpu, name, target):
    assert with_defaults([], cpu, name)[:-1] == ["-O3", *target, "--parallel"]


def test_own_flags_replace_the_defaults_of_their_names():
    own = ["-O1", "--mcpu=skylake", "--parallel=false", "--parallelize-ops=NONE"]
    assert with_defaults(own, named_cpu("avx2"), "znver3") == ["--march=x86-64", *own]
    assert with_defaults(own, Cpu("s390x"), "z16") == own


@pytest.mark.parametrize("text", ["-o x", "--tag=x", "--EmitMLIR", "-shapeInformation=0:1", "'"])
def test_flags_that_omep_controls_are_errors(text):
    with pytest.raises(OptionError, match="compile_options"):
        parse_flags(text)


def test_flags_reach_the_compiler_as_they_are_written(double):
    text = "--ops-for-call='Conv MatMul' '-L$(touch made);*' -L$HOME"
    assert_matches_ort(NEGATE, FEED, compile_options=text, **double.options)
    (arguments,) = double.compiles()
    assert {"--ops-for-call=Conv MatMul", "-L$(touch made);*", "-L$HOME"} < set(arguments)


def test_a_flag_that_the_compiler_rejects_is_an_error_even_with_fallback(double):
    with pytest.raises(OptionError, match=r"Unknown command line argument '--no-such-flag'"):
        options = {"compile_options": "--no-such-flag", "on_error": "fallback"}
        provider_session(NEGATE, **options, **double.options)
    assert len(double.compiles()) == 1


def test_the_identity_covers_flags_cpu_and_compiler(double, monkeypatch):
    def identity(**options):
        return OnnxMlirCompiler(parse_options({**double.options, **options})).identity()

    seen = [identity(), identity(compile_options="-O2")]
    assert identity() == seen[0]
    monkeypatch.setenv("ONNX_MLIR_FLAGS", "--disable-simd")
    seen.append(identity())
    monkeypatch.setenv("OMEP_CPU", "portable")
    seen.append(identity())
    double.path.write_text(double.path.read_text() + "# rebuilt\n")
    seen.append(identity())
    assert len(set(seen)) == len(seen)


def use_engine(double, monkeypatch, name):
    monkeypatch.setenv("PATH", str(double.add_engine(name)))
    cache = double.cache / 'a, "b": c'
    return {"compiler": "onnx-mlir", "compiler_image": "example/image:1", "cache_dir": cache}


@pytest.mark.parametrize("engine", ["docker", "podman"])
def test_a_container_sees_one_folder_and_no_network(double, monkeypatch, engine):
    session = assert_matches_ort(NEGATE, FEED, **use_engine(double, monkeypatch, engine))
    assert session.report().regions[0].details["version"] == "onnx-mlir version 0.0-double"
    *_, version, compiling = double.calls(".engine")
    for call, mounts in ((version, 0), (compiling, 1)):
        own = call[: call.index("example/image:1")]
        assert {"--rm", "--network=none", "--entrypoint=onnx-mlir"} < set(own)
        assert sum(word.startswith(("--mount", "-v", "--volume")) for word in own) == mounts
        assert (f"--user={os.getuid()}:{os.getgid()}" in own) == (engine == "docker")


@pytest.mark.parametrize(("entry_point", "is_used"), [("wrapper", True), ("/bin/echo", False)])
def test_an_images_entry_point_is_used_if_it_is_the_compiler(
    double, monkeypatch, entry_point, is_used
):
    double.path.with_name("wrapper").symlink_to(double.path)
    monkeypatch.setenv("DOUBLE_ENTRY_POINT", entry_point)
    assert_matches_ort(NEGATE, FEED, **use_engine(double, monkeypatch, "docker"))
    assert ("--entrypoint=onnx-mlir" not in double.calls(".engine")[-1]) == is_used


def test_a_container_that_runs_out_of_time_is_removed(double, monkeypatch):
    (double.log.parent / "docker").mkdir()
    (double.log.parent / "docker" / "sleep").symlink_to("/bin/sleep")
    options = use_engine(double, monkeypatch, "docker")
    monkeypatch.setenv("DOUBLE_FAULT", "hang Neg")
    with pytest.raises(CompileTimeoutError):
        provider_session(NEGATE, compile_timeout=1, **options)
    *_, compiling, removal = double.calls(".engine")
    assert removal[:2] == ["rm", "--force"]
    assert f"--name={removal[2]}" in compiling


def test_the_image_may_have_the_name_that_onnx_mlirs_own_packages_use(double, monkeypatch):
    options = use_engine(double, monkeypatch, "docker")
    options["compiler_image_name"] = options.pop("compiler_image")
    assert_matches_ort(NEGATE, FEED, **options)
    assert "example/image:1" in double.calls(".engine")[-1]
    with pytest.raises(OptionError, match="are one option"):
        parse_options(options | {"compiler_image": "another"})


def test_an_image_cannot_pass_for_an_engine_flag():
    with pytest.raises(OptionError, match="not the name of an image"):
        find(compiler_image="--privileged")


def test_om_pyrt_is_needed_only_when_it_is_asked_for(double, monkeypatch):
    monkeypatch.setitem(sys.modules, "om_pyrt", None)
    with pytest.raises(OptionError, match="needs the om_pyrt package"):
        provider_session(NEGATE, runtime="om_pyrt", on_error="fallback", **double.options)
    session = assert_matches_ort(NEGATE, FEED, **double.options)
    np.testing.assert_array_equal(session.run(None, FEED)[0], -FEED["x"])
