"""Tables of cases that several kinds of result show."""

from collections.abc import Iterable

from onnxprof.analysis.tables import Tables
from onnxprof.analysis.wording import error_text, interval, number, percent
from onnxprof.report.summary import Table

MOST_INPUTS = 8
# A generation's first and last steps are each given as the median of this many.
END_STEPS = 5


def latency_columns(tables: Tables, indices: list[int]) -> dict[str, Iterable[str]]:
    rows = tables.cases.iloc[indices]
    return {
        "<case": (tables.labels[index] for index in indices),
        "ms": map(number, rows["latency_ms"]),
        "95% interval": (interval(tables.latencies[index]) for index in indices),
        "p95 ms": map(number, rows["p95_ms"]),
        "samples/s": map(number, rows["samples_per_s"]),
        "load ms": map(number, rows["load_ms"]),
        "peak MB": map(number, rows["peak_rss_mb"]),
        "no copies ms": map(number, rows["without_copies_ms"]),
        "error": map(error_text, rows["output_error"], rows["error_samples"]),
        "cosine": (number(each, 5) for each in rows["cosine"]),
        "top-1": map(percent, rows["top1_agreement"]),
        "<status": rows["status"].replace("ok", ""),
    }


def generation_tables(tables: Tables, indices: Iterable[int]) -> list[Table]:
    indices = [i for i in indices if tables.measurements[i].generation and i in tables.measured]
    rows = tables.cases.iloc[indices]
    later = [tables.rows(tables.steps, index)["latency_ms"][1:] for index in indices]
    columns = {
        "<case": (tables.labels[index] for index in indices),
        "prompt": (f"{count:,}" for count in rows["prompt_tokens"]),
        "first token ms": map(number, rows["first_token_ms"]),
        "tokens/s": map(number, rows["tokens_per_s"]),
        "first steps ms": (number(each[:END_STEPS].median()) for each in later),
        "last steps ms": (number(each[-END_STEPS:].median()) for each in later),
        "cache MB": map(number, rows["cache_mb"]),
    }
    note = "Tokens a second are those after the first, over the whole batch."
    return [Table.of("Generation", columns, note)] if indices else []


def input_table(tables: Tables, index: int) -> Table:
    inputs, rows = tables.measurements[index].inputs, []
    for each in inputs[:MOST_INPUTS]:
        shape = "×".join(map(str, each.shape or ())) or "scalar"
        rows.append([each.name, each.dtype, shape, each.values, each.flags])
    where = f" ({tables.labels[index]})" if len(tables.ids) > 1 else ""
    more = len(inputs) - MOST_INPUTS
    note = f"And {more} more, listed in profile.json." if more > 0 else ""
    if tables.measurements[index].shapes_vary:
        note = f"These are the first sample's shapes. {note}".strip()
    headings = ["<input", "<type", "<shape", "<values", "<change with"]
    return Table(f"Inputs{where}", headings, rows, note, per_case=True)
