"""The summary of a search, with the code that reproduces its winner."""

import json

from msgspec.structs import replace

from onnxprof.analysis.limits import cost_ms, excess, frontier, tail_ms
from onnxprof.analysis.statistics import p95, per_sample_ratio, ratio
from onnxprof.analysis.tables import Tables
from onnxprof.analysis.wording import factor, number, small
from onnxprof.measure.providers import full_name
from onnxprof.report.kinds.profile import latency_table
from onnxprof.report.summary import Summary, Table

_LEVELS = {
    "none": "DISABLE_ALL",
    "basic": "ENABLE_BASIC",
    "extended": "ENABLE_EXTENDED",
    "all": "ENABLE_ALL",
}


def describe(summary: Summary, tables: Tables) -> None:
    search = tables.recording.search
    assert search
    limits = [f"p95 at most {search.max_p95_ms:g} ms"] if search.max_p95_ms else []
    limits += [f"error at most {search.max_error:g}"] if search.max_error is not None else []
    goal = "most throughput" if search.goal == "throughput" else "least latency"
    summary.title += f": the {goal}" + (f" with {' and '.join(limits)}" if limits else "")
    if search.best is not None:
        summary.headlines = [f"Best: {_figures(tables, search.best)}", _gain(tables)]
        summary.headlines += _too_inexact(tables)
        summary.code = snippet(tables)
    elif search.nearest_miss is not None:
        miss = _figures(tables, search.nearest_miss)
        summary.headlines = ["No setting meets the limits.", f"Nearest miss: {miss}"]
    on_frontier = frontier({index: tables.measurements[index] for index in tables.measured})
    marked = {search.best: "best", search.nearest_miss: "nearest miss"}
    shown = {*on_frontier, search.default, *marked} & tables.measured.keys()
    by_latency = sorted(tables.measured, key=lambda index: tables.cases["latency_ms"][index])
    for indices, heading, into in (
        (
            [i for i in by_latency if i in shown],
            "The latency-throughput frontier, and the default",
            summary.overview,
        ),
        ([i for i in by_latency if i not in shown], "Other settings tried", summary.details),
    ):
        table = latency_table(tables, indices, heading)
        rows = []
        for index, row in zip(indices, table.rows, strict=True):
            over = "over a limit" if excess(tables.measurements[index], search) > 1 else ""
            marks = [marked.get(index) or over, "default" if index == search.default else ""]
            rows.append([*row, ", ".join(filter(None, marks))])
        if rows:
            into.append(Table(heading, [*table.headings, "<"], rows).without_empty_columns())
    summary.notes.append("Only the best and the default were confirmed; the rest are short trials.")


def _figures(tables: Tables, index: int) -> str:
    measurement, row = tables.measurements[index], tables.cases.iloc[index]
    words = [
        word for name, word in measurement.case.words().items() if name not in ("model", "host")
    ]
    tail = f"{'p95' if p95(measurement) else 'slowest call'} {number(tail_ms(measurement))} ms"
    error = f", output error {small(row['output_error'])}" if measurement.output_error else ""
    rate = f", {number(row['samples_per_s'])} samples/s" if measurement.case.batch else ""
    return f"{', '.join(words)}. {number(row['latency_ms'])} ms, {tail}{rate}{error}."


def _gain(tables: Tables) -> str:
    search = tables.recording.search
    assert search and search.best is not None and search.default is not None
    if search.best == search.default:
        return "That is the default: no other setting was confirmed to be faster."
    compared = per_sample_ratio if search.goal == "throughput" else ratio
    cost = compared(tables.measurements[search.default], tables.measurements[search.best])
    if cost is None:
        return "The default could not be measured."
    return f"Measured afresh, in turns, it is {factor(cost.inverse())} as fast as the default."


def _too_inexact(tables: Tables) -> list[str]:
    """The fastest setting that only its error ruled out, if it beats the winner."""
    search = tables.recording.search
    assert search and search.best is not None
    lenient = replace(search, max_error=None)
    costs = {
        index: cost_ms(measurement, search)
        for index, measurement in enumerate(tables.measurements)
        if index == search.best or excess(measurement, lenient) <= 1 < excess(measurement, search)
    }
    if (fastest := min(costs, key=costs.__getitem__)) == search.best:
        return []
    advice = "" if tables.recording.settings.inputs else " Real data (--inputs) may err less."
    return [f"Faster in a short trial, but over --max-error: {_figures(tables, fastest)}{advice}"]


def snippet(tables: Tables) -> str:
    """Python that opens the winning session. `best.onnx` is in the result's folder."""
    recording = tables.recording
    search, settings = recording.search, recording.settings
    assert search and search.best is not None
    case = tables.measurements[search.best].case
    path = "best.onnx" if search.changed_model else recording.sources[0].file
    provider = full_name(case.provider or "cpu")
    own = dict(settings.provider_option) if case.provider != "cpu" else {}
    level = _LEVELS[case.opt or "all"]
    lines = [
        "import onnxruntime as ort",
        "",
        "options = ort.SessionOptions()",
        f"options.intra_op_num_threads = {case.threads}",
        f"options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_{level}",
    ]
    for key, text in settings.session_option.items():
        call = f"options.add_session_config_entry({key!r}, {text!r})"
        lines.append(call if "." in key else f"# Also set the option {key!r} to {text!r}.")
    lines += [f"options.register_custom_ops_library({each!r})" for each in settings.custom_ops]
    lines += [
        f"# Run with {key!r} set to {text!r} in the environment."
        for key, text in settings.env.items()
    ]
    if case.provider == "openvino":
        own.setdefault(
            "load_config", json.dumps({"CPU": {"INFERENCE_NUM_THREADS": str(case.threads)}})
        )
    if case.provider in ("openvino", "webgpu"):
        lines[1:1] = [f"import onnxruntime_ep_{case.provider} as plugin"]
        lines += [
            f"ort.register_execution_provider_library({provider!r}, plugin.get_library_path())",
            f"devices = [d for d in ort.get_ep_devices() if d.ep_name == {provider!r}]",
            f"options.add_provider_for_devices(devices[:1], {own!r})",
            f"session = ort.InferenceSession({path!r}, options)",
        ]
    else:
        lines += ["ort.preload_dlls()"] if case.provider in ("cuda", "tensorrt") else []
        chosen = (provider, own) if own else provider
        lines += [
            f"providers = [{chosen!r}]",
            f"session = ort.InferenceSession({path!r}, options, providers)",
        ]
    return "\n".join(lines + ([f"batch = {case.batch}"] if case.batch else []))
