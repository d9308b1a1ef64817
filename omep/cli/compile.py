"""Compile a model ahead of time, into an ONNX model that opens with no compiler.

The result holds native code, so it opens only with the provider option trust_compiled_model=1.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from typing import Any

from omep.cli import arguments
from omep.errors import InputError, OptionError
from omep.native.cpu import NAMED_CPUS, Cpu, named_cpu
from omep.native.platform.targets import PLATFORMS, Platform
from omep.options import parse_options
from omep.report import Report

HELP = "write a model that holds its compiled code, and opens with no compiler"
EXAMPLE = """omep compile model.onnx -o compiled.onnx
omep compile model.onnx -o fleet.onnx --cpu avx2 --cpu avx512
omep compile model.onnx -o desktop.onnx --target windows-x86_64
omep compile genai-folder -o compiled-folder"""
#: For another platform, whose CPUs are unknown. Portable code alone would be slower than ORT.
_USUAL_CPUS = {"x86_64": ["sse2", "avx2", "avx512"], "aarch64": ["neon", "neon-dotprod"]}
_LARGEST_SINGLE_FILE = 16 << 20
_OPTIONS = (
    *("compiler", "compiler_path", "compiler_image", "compile_options", "compile_timeout"),
    *("placement", "exclude_ops", "on_error", "precision", "padding", "winograd"),
    *("kernels", "cache_dir", "dump_dir"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="OUT",
        help="the model to write; for a folder of onnxruntime-genai, "
        "a new folder unless it ends in .onnx",
    )
    names = ", ".join(["host (the default)", "portable", *NAMED_CPUS])
    parser.add_argument(
        "--cpu", action="append", metavar="NAME", help=f"a CPU to hold code for; repeat it: {names}"
    )
    targets = ", ".join(["host (the default)", *(platform.name for platform in PLATFORMS)])
    parser.add_argument(
        "--target", action="append", metavar="OS-ARCH", help=f"where it runs; repeat it: {targets}"
    )
    parser.add_argument(
        "--external-data",
        action=argparse.BooleanOptionalAction,
        help="put the weights in OUT.data, which opens faster (default: for a model over 16 MB)",
    )
    arguments.add_json(parser)
    arguments.add_provider_options(parser, *_OPTIONS)


def run(args: argparse.Namespace) -> int:
    from omep.analysis.model_files import GenaiConfig
    from omep.analysis.models import locate

    options = arguments.provider_options(args)
    cpus = _chosen_cpus(_listed(args.cpu), [Platform.parse(name) for name in _listed(args.target)])
    found = locate(args.model)
    output: Path = args.output

    def compile_file(model: Path, path: Path) -> tuple[list[Path], Report]:
        return _compile_file(model, path, cpus, options, args.external_data)

    if isinstance(found, GenaiConfig) and output.suffix.lower() != ".onnx":
        from omep.analysis.genai_folders import copying_folder

        with copying_folder(found, output) as decoder:
            written, report = [output], compile_file(found.decoder, decoder)[1]
    else:
        model = found.decoder if isinstance(found, GenaiConfig) else found
        written, report = compile_file(model, output)

    if args.json:
        identities = list(dict.fromkeys(cpu.identity for cpu in cpus.values()))
        targets = list(dict.fromkeys(cpu.platform.name for cpu in cpus.values()))
        result = {"files": written, "cpus": identities, "targets": targets}
        arguments.print_json({**result, "report": report.to_json()})
        return 0
    print(f"{report}\n\nWrote {' and '.join(map(str, written))}.", end=" ")
    if report.regions:
        print(f"It has code for {', '.join(cpus)}, and opens with trust_compiled_model=1.")
    else:
        print("Nothing was compiled, so it is a plain ONNX model.")
    return 0


def _listed(flags: list[str] | None) -> list[str]:
    return [name.strip() for given in flags or () for name in given.split(",")]


def _chosen_cpus(names: list[str], targets: list[Platform]) -> dict[str, Cpu]:
    """By the names that ``CPUS_KEY`` takes. Each target has the CPUs of its own architecture."""
    if not targets:
        return {name: named_cpu(name) for name in names or ["host"]}
    chosen: dict[str, Cpu] = {}
    used = set()
    for target in targets:
        fitting = [name for name in names if _is_cpu_of(name, target)]
        used.update(fitting)
        usual = (
            ["host"] if target == Platform.host() else _USUAL_CPUS.get(target.arch, ["portable"])
        )
        chosen |= {f"{target.name}:{name}": named_cpu(name, target) for name in fitting or usual}
    if strays := [name for name in names if name not in used]:
        listed = " or ".join(target.name for target in targets)
        raise OptionError(f"{strays[0]} is no CPU of {listed}.")
    return chosen


def _is_cpu_of(name: str, target: Platform) -> bool:
    if name.lower() in ("host", "native"):
        return target == Platform.host()
    return name.lower() == "portable" or named_cpu(name).arch == target.arch


def _compile_file(
    model: Path, output: Path, cpus: dict[str, Cpu], options: dict[str, str], external: bool | None
) -> tuple[list[Path], Report]:
    """The result has the files that were written, the model first."""
    from omep.analysis.files import check_output
    from omep.analysis.model_files import external_files

    data_files = [model.parent / name for name in external_files(model)]
    outputs = [output]
    large = bool(data_files) or model.stat().st_size > _LARGEST_SINGLE_FILE
    if large if external is None else external:
        outputs.insert(0, output.with_name(f"{output.name}.data"))
    for path in outputs:
        check_output(path, [model, *data_files])

    with tempfile.TemporaryDirectory(prefix=".omep-", dir=output.parent) as folder:
        report = _compile(model, Path(folder, output.name), cpus, options)
        if len(outputs) == 1:
            _bring_weights_inside(Path(folder, output.name))
        written = [path for path in outputs if Path(folder, path.name).exists()]
        for path in written:
            Path(folder, path.name).replace(path)
    return written[::-1], report


def _compile(model: Path, output: Path, cpus: dict[str, Cpu], options: dict[str, str]) -> Report:
    """The larger weights go beside the output, in a file that ONNX Runtime writes only once."""
    import onnx
    from onnxruntime import GraphOptimizationLevel

    from omep.analysis.models import Model
    from omep.provider import plugin
    from omep.provider.epcontext import CPUS_KEY, splicing
    from omep.provider.epcontext.bundle import compatibility_of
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
    splicing.splice(proto, creation.contexts, compatibility_of(list(dict.fromkeys(cpus.values()))))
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
