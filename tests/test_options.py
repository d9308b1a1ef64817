from pathlib import Path

import pytest

from omep.compilers import select
from omep.errors import OptionError
from omep.native.cpu import Cpu
from omep.options import OPTION_TABLE, Options, format_options, parse_options


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for option in OPTION_TABLE:
        monkeypatch.delenv(option.variable, raising=False)


def test_text_and_python_values_mean_the_same():
    text = {"exclude_ops": " Conv, Add,", "verify": "3", "trust_compiled_model": "1"}
    text |= {"compile_timeout": "2.5", "cache_dir": "/a b", "placement": "ALL"}
    values = {"exclude_ops": ["Add", "Conv"], "verify": 3, "trust_compiled_model": True}
    values |= {"compile_timeout": 2.5, "cache_dir": Path("/a b"), "placement": "all"}
    expected = Options(**{**values, "exclude_ops": frozenset({"Add", "Conv"})})
    assert parse_options(text) == parse_options(values) == expected
    assert parse_options(format_options(expected)) == expected


def test_a_given_option_beats_the_environment(monkeypatch):
    monkeypatch.setenv("OMEP_VERIFY", "2")
    assert [parse_options(given).verify for given in ({}, {"verify": 0}, {"verify": ""})] == [
        2,
        0,
        0,
    ]
    monkeypatch.setenv("OMEP_VERIFY", "many")
    with pytest.raises(OptionError, match="OMEP_VERIFY"):
        parse_options({})


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"placment": "all"}, "Did you mean 'placement'"),
        ({"compiler": "onnx_mlir"}, "Did you mean 'onnx-mlir'"),
        ({"kernel_choices": "x"}, "no option"),
        ({"verify": -1}, "whole number"),
        ({"compile_timeout": "nan"}, "seconds"),
        ({"compile_timeout": 0}, "seconds"),
        ({"trust_compiled_model": "no"}, "0 or 1"),
        ({"exclude_ops": "Conv;Add"}, "commas"),
        ({"cache_dir": 3}, "text"),
    ],
)
def test_a_mistake_is_named(given, words):
    with pytest.raises(OptionError, match=words):
        parse_options(given)


def test_the_manual_lists_every_option():
    page = (Path(__file__).parent.parent / "docs" / "options.md").read_text(encoding="utf-8")
    assert [option.name for option in OPTION_TABLE if f"| `{option.name}` |" not in page] == []


@pytest.mark.parametrize(
    ("arch", "on_path", "given", "chosen"),
    [
        ("x86_64", True, {}, "embedded"),
        ("x86_64", False, {"compiler_path": "p"}, "onnx-mlir"),
        ("x86_64", False, {"compiler_image": "i"}, "onnx-mlir"),
        ("x86_64", True, {"compiler": "embedded", "compiler_path": "p"}, "embedded"),
        ("s390x", True, {}, "onnx-mlir"),
        ("s390x", False, {}, "embedded"),
    ],
)
def test_which_compiler_auto_means(monkeypatch, arch, on_path, given, chosen):
    monkeypatch.setattr(select, "host_cpu", lambda: Cpu(arch))
    monkeypatch.setattr(select.shutil, "which", lambda _: on_path)
    assert select.compiler_name(parse_options(given)) == chosen


def test_om_pyrt_needs_onnx_mlir():
    with pytest.raises(OptionError, match="compiler=onnx-mlir"):
        select.select_compiler(Options(compiler="embedded", runtime="om_pyrt"))
