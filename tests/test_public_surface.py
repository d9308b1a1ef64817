"""What is public must keep working. Add to these lists; never take anything from them."""

import dataclasses
import inspect

import pytest

import omep
from omep import errors, report
from omep.cli.main import build_parser
from omep.options import OPTION_TABLE, Options

OPTIONS = {
    "compiler": ("auto", "auto embedded onnx-mlir"),
    "compiler_path": (None, ""),
    "compiler_image": (None, ""),
    "compile_options": (None, ""),
    "kernels": ("auto", "auto omep onnx-mlir"),
    "placement": ("auto", "auto all"),
    "exclude_ops": (frozenset(), ""),
    "on_error": ("fallback", "fallback raise"),
    "startup": ("wait", "wait background"),
    "precision": ("fp32", "fp32 bf16 int8"),
    "padding": ("exact", "exact skip"),
    "winograd": ("auto", "auto off"),
    "runtime": ("native", "native om_pyrt"),
    "verify": (0, ""),
    "compile_timeout": (300, ""),
    "trust_compiled_model": (False, ""),
    "cache_dir": (None, ""),
    "dump_dir": (None, ""),
}
EVERY_OPTION = " ".join(f"--{name.replace('_', '-')}" for name in OPTIONS)
INPUTS = "--inputs --dim --shape --threads --json"
COMPILER = "--compiler-path --compiler-image --compile-options --compile-timeout --cache-dir"
FLAGS = {
    "bench": f"{INPUTS} --seconds --tolerance --prompt-tokens {EVERY_OPTION}",
    "explain": f"{INPUTS} --html {EVERY_OPTION}",
    "verify": f"{INPUTS} -o --output {EVERY_OPTION}",
    "tune": f"{INPUTS} --seconds --tolerance {COMPILER} --precision --winograd",
    "compile": f"-o --output --cpu --target --external-data --no-external-data --json {COMPILER} "
    "--compiler --dump-dir --exclude-ops --on-error --placement --precision --padding --winograd "
    "--kernels",
    "library": "-o --output --target --json",
    "run": f"-m {EVERY_OPTION}",
    "cache": "--all --json --cache-dir",
    "doctor": f"--json {COMPILER} --compiler --runtime",
    "enable": "",
    "disable": "",
}


TORCH = {
    "ONNXMLIRTorch": "module options keywords",
    "create_compiled_model": "model backend target_opset use_dynamic verbose enable_pattern "
    "disable_pattern return_storage rename_inputs dump_prefix dump_patterns optimize "
    "ort_optimize use_fused_aten_ops processor order_algorithm",
    "clear_metrics": "",
    "get_fused_aten_ops_dispatcher": "",
    "explain": "format sort_by detailed",
    "explain_context": "format sort_by export_to detailed",
    "init_aten_op_executor": "",
    "intercept_forward": "module",
    "onnxmlir_backend": "graph_module example_inputs options mode",
    "register_onnxmlir_backend": "",
}


def parameters(function):
    return list(inspect.signature(function).parameters)


def test_the_names_and_arguments_for_torch():
    pytest.importorskip("torch")
    import omep.torch

    assert set(omep.torch.__all__) == {*TORCH, "config"}
    assert {name: " ".join(parameters(getattr(omep.torch, name))) for name in TORCH} == TORCH
    assert {"cache_dir", "enable_explain"} <= set(dir(omep.torch.config))


def test_names_and_arguments():
    assert sorted(omep.__all__) == ["InferenceSession", "__version__", "enable", "report_of"]
    assert parameters(omep.report_of) == ["session"]
    assert parameters(omep.enable) == []
    assert parameters(omep.InferenceSession) == [
        *("path_or_bytes", "sess_options", "providers", "provider_options", "kwargs")
    ]
    assert parameters(omep.InferenceSession.report) == ["self"]


def test_the_report():
    public = {
        report.Report: "regions left_on_ort notes state compiled_nodes compile_seconds summary "
        "to_json",
        report.RegionReport: "compiler nodes compile_seconds cache_hit miss_reason name details",
        report.NodeReport: "name op_type reason",
    }
    for cls, names in public.items():
        assert {field.name for field in dataclasses.fields(cls)} | set(dir(cls)) >= set(
            names.split()
        )


def test_errors():
    names = "OptionError CompilerNotFoundError CompileError CompileTimeoutError CompiledModelError"
    assert all(issubclass(getattr(errors, name), errors.OmepError) for name in names.split())
    assert issubclass(errors.OptionError, ValueError)
    assert issubclass(errors.OmepWarning, UserWarning)


def test_options_their_defaults_values_and_variables():
    found = {o.name: (getattr(Options(), o.name), " ".join(o.choices)) for o in OPTION_TABLE}
    assert found == OPTIONS
    assert [o.variable for o in OPTION_TABLE] == [f"OMEP_{name.upper()}" for name in OPTIONS]


def flags_by_command():
    commands = build_parser()._subparsers._group_actions[0].choices
    return {
        name: {flag for action in parser._actions for flag in action.option_strings}
        - {"-h", "--help"}
        for name, parser in commands.items()
    }


def test_commands_and_flags():
    assert flags_by_command() == {name: set(flags.split()) for name, flags in FLAGS.items()}
