"""The results as Markdown."""

import statistics

from benchmarks.engines import TITLES
from benchmarks.models import ROWS, GenerationRow, Row
from omep.analysis.timing import Speedup, format_time
from omep.report import counted


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def in_order(by_row, kind=object):
    rows = (row for row in ROWS.values() if isinstance(row, kind))
    return [(row, by_row[row.name]) for row in rows if row.name in by_row]


def geometric_mean(by_row, engine):
    """Of the ONNX rows with default options that every engine ran, so that means compare."""
    results = [result for row, result in in_order(by_row, Row) if not row.options]
    engines = {engine}.union(*results)
    ratios = [result[engine]["speedup"]["ratio"] for result in results if result.keys() == engines]
    return statistics.geometric_mean(ratios) if ratios else None


def _speedup(result, engine):
    if engine not in result:
        return ""
    return f"{Speedup(**result[engine]['speedup'])}{'' if result[engine]['right'] else ' †'}"


def _each(result, field, form):
    engines = [name for name in TITLES if field in result.get(name, {})]
    return " / ".join(format(result[name][field], form) for name in engines)


def _onnx_table(by_row):
    header = ["model", "ORT", "omep", "omep over ORT", "OpenVINO over ORT"]
    header += ["share of FMA peak", "omep's error"]
    rows = [
        [
            row.title,
            *(format_time(result[e]["seconds"]) if e in result else "" for e in ("ort", "omep")),
            *(_speedup(result, engine) for engine in ("omep", "openvino")),
            _each(result, "share_of_peak", ".0%"),
            _error(row, result),
        ]
        for row, result in in_order(by_row, Row)
    ]
    means = [geometric_mean(by_row, engine) for engine in ("omep", "openvino")]
    partial = len({tuple(result) for _, result in in_order(by_row, Row)}) > 1
    title = "geometric mean, default options" + ", of the rows that all ran" * partial
    rows.append([title, "", "", *(f"{m:.2f}×" if m else "" for m in means), "", ""])
    return _table(header, rows)


def _generation_table(by_row):
    header = ["model", "tokens a second", "omep over ORT", "llama.cpp over ORT", "loss"]
    rows = []
    for row, result in in_order(by_row, GenerationRow):
        tokens = 1 if row.generates else row.prompt_tokens
        rates = {name: {"rate": tokens / one["seconds"]} for name, one in result.items()}
        speedups = (_speedup(result, engine) for engine in ("omep", "llama.cpp"))
        rows.append(
            [row.title, _each(rates, "rate", ".0f"), *speedups, _each(result, "loss", ".3f")]
        )
    return _table(header, rows)


def speed_tables(threads, by_row):
    makers = {Row: _onnx_table, GenerationRow: _generation_table}
    tables = "\n\n".join(make(by_row) for kind, make in makers.items() if in_order(by_row, kind))
    wrong = any(not one["right"] for result in by_row.values() for one in result.values())
    footnote = "\n\n† Its answers are further off than the benchmark allows." if wrong else ""
    return f"### {counted(int(threads), 'thread')}\n\n{tables}{footnote}"


def _error(row, result):
    if "omep" not in result:
        return ""
    if cosine := result["omep"].get("cosine"):
        return f"cosine {cosine:.4f}"
    if row.float_model:
        return f"{result['omep']['error']:.3g} from float (ORT: {result['ort']['error']:.3g})"
    return f"{result['omep']['error']:.0e}"


def startup_table(by_row):
    header = ["model", "omep's first start (s)", "start (s)", "memory (MB)", "peak memory (MB)"]
    fields = [("cold_seconds", ".1f"), ("start_seconds", ".2f")]
    fields += [("memory_mb", ".0f"), ("peak_memory_mb", ".0f")]
    rows = [
        [row.title, *(_each(result, *field) for field in fields)]
        for row, result in in_order(by_row)
    ]
    return f"### Start-up and memory\n\n{_table(header, rows)}"


def placement_table(by_row):
    rows = [[row.title, r["omep"]["placement"]] for row, r in in_order(by_row) if "omep" in r]
    return f"### What omep compiled\n\n{_table(['model', 'placement'], rows)}"


def markdown(results):
    setting = "; ".join(f"{name}: {value}" for name, value in results["setting"].items())
    order = " / ".join(TITLES.values())
    blocks = [f"{setting}. Several figures in a cell are for those of {order} that ran."]
    blocks += [
        speed_tables(threads, by_row) for threads, by_row in sorted(results["speed"].items())
    ]
    if results["startup"]:
        blocks.append(startup_table(results["startup"]))
    if results["speed"]:
        blocks.append(placement_table(next(iter(results["speed"].values()))))
    return "\n\n".join(blocks)
