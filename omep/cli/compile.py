"""Compile a model ahead of time, into an ONNX model that opens with no compiler.

The result holds native code, so it opens only with the provider option trust_compiled_model=1.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from omep.cli import arguments
from omep.errors import InputError
from omep.native.cpu import NAMED_CPUS, named_cpu
from omep.report import Report

HELP = "write a model that holds its compiled code, and opens with no compiler"
EXAMPLE = """omep compile model.onnx -o compiled.onnx
omep compile model.onnx -o fleet.onnx --cpu avx2 --cpu avx512"""
_OPTIONS = (
    *("compiler", "compiler_path", "compiler_image", "compile_options", "compile_timeout"),
    *("placement", "exclude_ops", "on_error", "precision", "cache_dir", "dump_dir"),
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
        action="store_true",
        help="put the weights in OUT.data, as for any model that has external data",
    )
    arguments.add_json(parser)
    arguments.add_provider_options(parser, *_OPTIONS)


def run(args: argparse.Namespace) -> int:
    from omep.analysis.files import check_output
    from omep.analysis.models import external_files, resolve_model

    options = arguments.provider_options(args)
    names = [name.strip() for given in args.cpu or ["host"] for name in given.split(",")]
    cpus = list(dict.fromkeys(named_cpu(name).identity for name in names))
    model = resolve_model(args.model)
    data_files = [model.parent / name for name in set(external_files(model))]
    output: Path = args.output
    outputs = [output]
    if data_files or args.external_data:
        outputs.insert(0, output.with_name(f"{output.name}.data"))
    for path in outputs:
        check_output(path, [model, *data_files])

    with tempfile.TemporaryDirectory(prefix=".omep-", dir=output.parent) as folder:
        staged = [Path(folder, path.name) for path in outputs]
        report = _compile(model, staged, names, options)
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
        print("Nothing was compiled, so it is the model as it was.")
    return 0


def _compile(model: Path, staged: list[Path], cpus: list[str], options: dict[str, str]) -> Report:
    """``staged`` is the file of weights, if there is to be one, and then the model."""
    import onnxruntime

    from omep.analysis.models import Model
    from omep.provider.context_writer import CPUS_KEY

    *data, output = staged
    config = {
        "ep.context_enable": "1",
        "ep.context_embed_mode": "1",
        "ep.context_file_path": str(output),
        CPUS_KEY: ",".join(cpus),
    }
    if data:
        config["ep.context_model_external_initializers_file_name"] = data[0].name
    settings = onnxruntime.SessionOptions()
    for key, value in config.items():
        settings.add_session_config_entry(key, value)
    # Above this level, the nodes that are left would be laid out for this CPU alone.
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    session = Model(model, threads=1).on_omep(options, settings)
    report = session.report()
    if not session.get_providers()[0].startswith("OnnxMlir"):
        raise InputError(" ".join(report.notes))
    if not output.exists():
        _copy(model, output, data[0].name if data else None)
    return report


def _copy(model: Path, output: Path, data_name: str | None) -> None:
    """ONNX Runtime writes nothing where nothing was compiled."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        proto = onnx.load(model, format="protobuf")
    except DecodeError as error:
        raise InputError(f"{model} cannot be compiled ahead: give its .onnx form") from error
    onnx.save(proto, output, "protobuf", save_as_external_data=bool(data_name), location=data_name)
