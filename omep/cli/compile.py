"""Compile a model ahead of time, into an ONNX model that opens with no compiler.

The result holds native code, so it opens only with the provider option trust_compiled_model=1.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from typing import Any

from omep.cli import arguments
from omep.errors import InputError
from omep.native.cpu import NAMED_CPUS, named_cpu
from omep.options import parse_options
from omep.report import Report

HELP = "write a model that holds its compiled code, and opens with no compiler"
EXAMPLE = """omep compile model.onnx -o compiled.onnx
omep compile model.onnx -o fleet.onnx --cpu avx2 --cpu avx512"""
_LARGEST_SINGLE_FILE = 16 << 20
_OPTIONS = (
    *("compiler", "compiler_path", "compiler_image", "compile_options", "compile_timeout"),
    *("placement", "exclude_ops", "on_error", "precision", "padding", "winograd"),
    *("cache_dir", "dump_dir"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT", help="the model to write"
    )
    names = ", ".join(["host (the default)", "portable", *NAMED_CPUS])
    parser.add_argument(
        "--cpu", action="append", metavar="NAME", help=f"a CPU to hold code for; repeat it: {names}"
    )
    parser.add_argument(
        "--external-data",
        action=argparse.BooleanOptionalAction,
        help="put the weights in OUT.data, which opens faster (default: for a model over 16 MB)",
    )
    arguments.add_json(parser)
    arguments.add_provider_options(parser, *_OPTIONS)


def run(args: argparse.Namespace) -> int:
    from omep.analysis.files import check_output
    from omep.analysis.model_files import external_files
    from omep.analysis.models import resolve_model

    options = arguments.provider_options(args)
    names = [name.strip() for given in args.cpu or ["host"] for name in given.split(",")]
    cpus = list(dict.fromkeys(named_cpu(name).identity for name in names))
    model = resolve_model(args.model)
    data_files = [model.parent / name for name in external_files(model)]
    output: Path = args.output
    outputs = [output]
    large = bool(data_files) or model.stat().st_size > _LARGEST_SINGLE_FILE
    if large if args.external_data is None else args.external_data:
        outputs.insert(0, output.with_name(f"{output.name}.data"))
    for path in outputs:
        check_output(path, [model, *data_files])

    with tempfile.TemporaryDirectory(prefix=".omep-", dir=output.parent) as folder:
        report = _compile(model, Path(folder, output.name), names, options)
        if len(outputs) == 1:
            _bring_weights_inside(Path(folder, output.name))
        written = [path for path in outputs if Path(folder, path.name).exists()]
        for path in written:
            Path(folder, path.name).replace(path)

    if args.json:
        arguments.print_json({"files": written[::-1], "cpus": cpus, "report": report.to_json()})
        return 0
    print(f"{report}\n\nWrote {' and '.join(map(str, written[::-1]))}.", end=" ")
    if report.regions:
        print(f"It has code for {', '.join(names)}, and opens with trust_compiled_model=1.")
    else:
        print("Nothing was compiled, so it is a plain ONNX model.")
    return 0


def _compile(model: Path, output: Path, cpus: list[str], options: dict[str, str]) -> Report:
    """The larger weights go beside the output, in a file that ONNX Runtime writes only once."""
    import onnx
    from onnxruntime import GraphOptimizationLevel

    from omep.analysis.models import Model
    from omep.provider import plugin
    from omep.provider.epcontext import CPUS_KEY, splicing
    from omep.session.reports import creation_of

    plugin.register(parse_options(options).cache_dir)
    # The graph as a provider sees it. Higher levels would lay it out for this CPU alone.
    config = {"session.save_model_format": "ONNX"}
    config["session.optimized_model_external_initializers_file_name"] = f"{output.name}.data"
    settings = _settings(GraphOptimizationLevel.ORT_ENABLE_BASIC, config)
    settings.optimized_model_filepath = str(output)
    Model(model, threads=1).on_ort(settings)
    proto = onnx.load(output, "protobuf", load_external_data=False)
    splicing.tidy(proto)
    output.write_bytes(proto.SerializeToString())

    config = {CPUS_KEY: ",".join(cpus), "ep.context_embed_mode": "1"}
    config["session.load_model_format"] = "ONNX"
    settings = _settings(GraphOptimizationLevel.ORT_DISABLE_ALL, config)
    creation = creation_of(Model(output, threads=1).on_omep(options, settings))
    assert creation is not None
    splicing.splice(proto, creation.contexts)
    output.write_bytes(proto.SerializeToString())
    return creation.report.build()


def _bring_weights_inside(path: Path) -> None:
    import onnx

    if sum(file.stat().st_size for file in path.parent.iterdir()) >= onnx.checker.MAXIMUM_PROTOBUF:
        raise InputError("a model of over 2 GB cannot be one file: leave out --no-external-data")
    path.write_bytes(onnx.load(path, "protobuf").SerializeToString())


def _settings(level: object, config: dict[str, str]) -> Any:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = level
    for key, value in config.items():
        settings.add_session_config_entry(key, value)
    return settings
