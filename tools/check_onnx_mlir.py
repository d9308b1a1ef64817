"""Recheck omep's table of operators against an onnx-mlir, with ONNX's own operator tests.

Every test that the table takes is compiled and compared with ONNX Runtime: as it is, with dynamic
shapes, and in the other element types of its row. The exit status is 1 if any differs.

    python tools/check_onnx_mlir.py --compiler-path DIR [--op Conv,Gemm] [--per-operator 3]
"""

import argparse
import collections
import importlib
import itertools
import multiprocessing
import os
import signal
import sys
import tempfile
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import omep
from omep.compilers.onnx_mlir.compiler import OnnxMlirCompiler
from omep.compilers.onnx_mlir.lowering import survey
from omep.compilers.onnx_mlir.site import ANY, FLOATS, SIGNED, TABLE, UNSIGNED
from omep.errors import CompileError, OmepError
from omep.graph.model import DType
from omep.graph.onnx_io import from_model
from omep.options import parse_options

VARIANTS = ("static", "dynamic", "types")
BATCH_SIZE = 16
TYPE_NAMES = {"all": ANY, "floats": FLOATS, "signed": SIGNED, "unsigned": UNSIGNED}
TYPE_NAMES |= {dtype.label: {dtype} for dtype in DType}
#: ONNX's tests are written for its newest opset, which ONNX Runtime may not load yet.
PREFERRED_OPSET = 22


@dataclass(frozen=True)
class OperatorCase:
    name: str
    node: onnx.NodeProto
    opset: int
    arrays: dict
    constants: frozenset = frozenset()
    is_dynamic: bool = False

    def shape(self, name):
        array = self.arrays[name]
        holds_sizes = array.ndim == 1 and array.dtype.kind == "i" and name != self.node.input[0]
        is_fixed = not self.is_dynamic or holds_sizes or array.size == 1
        return array.shape if is_fixed else [None] * array.ndim


def combine(cases):
    """One model that holds the cases side by side, and its feed."""
    graph, feed = helper.make_graph([], "cases", [], []), {}
    for number, case in enumerate(cases):
        node = graph.node.add()
        node.CopyFrom(case.node)
        for names in (node.input, node.output):
            names[:] = [name and f"{number}/{name}" for name in names]
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output if name)
        for name, array in case.arrays.items():
            if name in case.constants:
                graph.initializer.append(numpy_helper.from_array(array, f"{number}/{name}"))
            else:
                dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
                info = helper.make_tensor_value_info(f"{number}/{name}", dtype, case.shape(name))
                graph.input.append(info)
                feed[info.name] = array
    opsets = [helper.make_opsetid("", cases[0].opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def settings(threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def reference(case):
    """ONNX Runtime's outputs, or ``None`` if it cannot run the case."""
    model, feed = combine([case])
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), settings(1)).run(None, feed)
    except Exception:
        return None


def refusal(case):
    return survey(from_model(combine([case])[0])).refusals.get(0)


def onnx_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        tests = collect_testcases()
    plain_types = {dtype.numpy for dtype in (*ANY, DType.FLOAT16)}
    for test in tests:
        graph, given = test.model.graph, test.data_sets[0][0]
        inputs = [numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in given]
        is_plain = all(getattr(value, "dtype", "") in plain_types for value in inputs)
        if len(graph.node) == 1 and not graph.node[0].domain and inputs and is_plain:
            arrays = {i.name: np.asarray(v) for i, v in zip(graph.input, inputs, strict=True)}
            case = OperatorCase(
                test.name, graph.node[0], test.model.opset_import[0].version, arrays
            )
            # Cases of one opset share a compile.
            forms = (replace(case, opset=PREFERRED_OPSET), case)
            yield from itertools.islice(filter(reference, forms), 1)


def taken_form(case):
    """The case with as few constant inputs as the table needs, or ``None`` if it is refused."""
    names = list(case.arrays)
    for first_constant in range(len(names), 0, -1):
        form = replace(case, constants=frozenset(names[first_constant:]))
        if refusal(form) is None:
            return form if reference(form) else None
    return None


def retyped(case, dtype):
    """The case with another type wherever the operator's definition ties it to the row's."""
    formals = onnx.defs.get_schema(case.node.op_type, case.opset).inputs
    kinds = [formals[min(i, len(formals) - 1)].type_str for i in range(len(case.node.input))]
    kind, arrays = kinds[TABLE[case.node.op_type].typed_input], dict(case.arrays)
    for name, own in zip(case.node.input, kinds, strict=True):
        if name and own == kind:
            array = case.arrays[name]
            if array.dtype.kind == "f" and not dtype.is_float:
                spread = np.where(abs(array) < 1, array * 4 + 5, array)
                array = np.nan_to_num(spread).clip(-99, 99).astype(np.int64)
            arrays[name] = np.asarray(array.astype(dtype.numpy))
    return replace(case, name=f"{case.name} as {dtype.numpy}", arrays=arrays)


def variants(cases, wanted):
    """Of one operator's taken cases."""
    if "static" in wanted:
        yield from cases
    if "dynamic" in wanted:
        forms = (replace(case, name=f"{case.name}, dynamic", is_dynamic=True) for case in cases)
        yield from filter(None, map(taken_form, forms))
    if "types" in wanted and cases[0].node.op_type in TABLE:
        row = TABLE[cases[0].node.op_type]
        by_size = sorted(cases, key=lambda case: -sum(a.size for a in case.arrays.values()))
        tested = {DType.of(case.arrays[case.node.input[row.typed_input]]) for case in cases}
        for dtype in sorted(row.types - tested):
            forms = (retyped(case, dtype) for case in by_size)
            yield from itertools.islice((f for f in forms if reference(f) and not refusal(f)), 1)


def difference(case, outputs):
    for actual, expected in zip(outputs, reference(case), strict=True):
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return f"{actual.dtype}{actual.shape} for {expected.dtype}{expected.shape}"
        is_float = expected.dtype.kind == "f"
        same = np.isclose(actual, expected, 1e-4, 1e-5, True) if is_float else actual == expected
        if not np.all(same):
            return f"{actual[~same][:3]} for {expected[~same][:3]}"
    return None


def run_together(cases, options, pipe):
    onnxruntime.set_default_logger_severity(4)
    model, feed = combine(cases)
    try:
        providers = [("OnnxMlirProvider", options)]
        session = omep.InferenceSession(model.SerializeToString(), settings(2), providers)
        if left := session.report().left_on_ort:
            raise CompileError(f"left on ORT: {left[0].reason}")
        outputs = iter(session.run(None, feed))
    except Exception as error:
        pipe.send(" ".join(str(error).split())[:400])
        return
    counts = [sum(map(bool, case.node.output)) for case in cases]
    pairs = zip(cases, counts, strict=True)
    pipe.send([difference(case, list(itertools.islice(outputs, n))) for case, n in pairs])


def faults(cases, options):
    """Each case's fault, or ``None``. A process of its own survives compiled code that crashes."""
    # A plain fork can inherit a lock that one of ONNX Runtime's threads holds.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["numpy", "onnx", "omep.compilers.onnx_mlir.building"])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=run_together, args=(cases, options, sender))
    process.start()
    sender.close()
    try:
        result = receiver.recv()
    except EOFError:
        result = None
    process.join()
    if isinstance(result, list):
        return result
    if len(cases) == 1:
        return [result or f"the process died ({signal.strsignal(abs(process.exitcode))})"]
    middle = len(cases) // 2
    return faults(cases[:middle], options) + faults(cases[middle:], options)


def check(cases, options):
    """Print the faults as they are found, and return how many there were."""
    count = 0
    for _, group in itertools.groupby(sorted(cases, key=lambda c: c.opset), lambda c: c.opset):
        while batch := list(itertools.islice(group, BATCH_SIZE)):
            for case, fault in zip(batch, faults(batch, options), strict=True):
                if fault:
                    count += 1
                    print(f"WRONG {case.name}: {fault}", flush=True)
    return count


def report_missing(cases, compiler):
    """Name the operators outside the table that this onnx-mlir compiles, as it may have grown."""
    for case in cases:
        model = onnx.shape_inference.infer_shapes(combine([case])[0])
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(model, Path(folder) / "case.onnx")
            try:
                compiler.installation.run(["--EmitObj", "case.onnx"], Path(folder), 60)
            except CompileError:
                continue
        print(f"NOT IN THE TABLE, but it compiles: {case.node.op_type}", flush=True)


def print_table():
    """In Markdown, beside the operators of ONNX's own domain that the embedded compiler has."""
    importlib.import_module("omep.compilers.embedded.ops")
    registry = importlib.import_module("omep.compilers.embedded.ops.registry")
    embedded = {op_type for domain, op_type in registry.OPERATORS if not domain}
    groups = collections.defaultdict(list)
    for op_type, row in sorted(TABLE.items()):
        types = row.types
        names = []
        for name, kind in TYPE_NAMES.items():
            if kind <= types:
                names.append(name)
                types -= kind
        limits = "; ".join(filter(None, [row.since > 7 and f"opset {row.since} on", row.limits]))
        groups[", ".join(names), limits].append(op_type + "†" * (op_type not in embedded))
    print("| operators | types | limits |\n|---|---|---|")
    for (types, limits), op_types in groups.items():
        print(f"| {', '.join(op_types)} | {types} | {limits} |")
    print("\n† marks those that the embedded compiler does not take.")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("compiler-path", "compiler-image", "compile-options", "kernels"):
        parser.add_argument(f"--{name}", help="as the provider option")
    parser.add_argument("--op", help="only these operators, separated by commas")
    parser.add_argument("--per-operator", type=int, metavar="N", help="at most N tests of each")
    parser.add_argument("--variants", nargs="*", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--refused", action="store_true", help="list the tests that are refused")
    parser.add_argument("--missing", action="store_true", help="try operators outside the table")
    parser.add_argument("--table", action="store_true", help="only print the table, for the docs")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    if arguments.table:
        return print_table()
    given = {k: v for k, v in vars(arguments).items() if k.startswith(("compile", "kernels")) and v}
    options = {"compiler": "onnx-mlir", "on_error": "raise", **given}
    try:
        compiler = OnnxMlirCompiler(parse_options(options))
    except OmepError as error:
        sys.exit(str(error))
    print(compiler.installation.version, *compiler.flags, flush=True)
    onnxruntime.set_default_logger_severity(4)
    # Reading past an input then crashes, instead of going unseen.
    os.environ["_OMEP_GUARD_PAGES"] = "end"

    taken, refused = collections.defaultdict(list), []
    for case in onnx_cases():
        if not arguments.op or case.node.op_type in arguments.op.split(","):
            if form := taken_form(case):
                taken[case.node.op_type].append(form)
            else:
                refused.append(case)
    if arguments.refused:
        for case in refused:
            print(f"refused {case.name}: {refusal(case)}")
    if arguments.missing:
        outside = {case.node.op_type: case for case in refused if case.node.op_type not in TABLE}
        report_missing(outside.values(), compiler)
    cases = []
    for own in taken.values():
        step = -(-len(own) // (arguments.per_operator or len(own)))
        cases += variants(own[::step], arguments.variants)
    with tempfile.TemporaryDirectory() as cache:
        wrong = check(cases, {**options, "cache_dir": cache})
    print(
        f"{len(taken)} operators; {sum(map(len, taken.values()))} tests taken and {len(refused)} "
        f"refused; {len(cases) - wrong} of {len(cases)} variants agree with ONNX Runtime"
    )
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
