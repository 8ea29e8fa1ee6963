"""Tables of cases that several kinds of result show."""

from collections.abc import Iterable

from onnxprof.bench.number_format import (
    agreement_text,
    cosine_text,
    drop_text,
    error_text,
    interval,
    number,
)
from onnxprof.bench.statistics import is_busy
from onnxprof.profiler.diagnostics.sweeps import how_to_narrow, noisy_cases
from onnxprof.profiler.tables import Tables
from onnxprof.report.summary import Table
from onnxprof.results.score import Score
from onnxprof.runtime.devices.providers import is_pytorch
from onnxprof.text import some

MOST_INPUTS = 8
# A generation's first and last steps are each given as the median of this many.
END_STEPS = 5
# With this many rounds or fewer, their number is what makes an interval wide.
FEW_ROUNDS = 3


def latency_columns(tables: Tables, indices: list[int]) -> dict[str, Iterable[str]]:
    rows = tables.cases.iloc[indices]
    # PyTorch's outputs are the model's own, so their error tells all that is needed.
    changed = ~rows["provider"].map(lambda name: isinstance(name, str) and is_pytorch(name))
    scores = [tables.measurements[index].score for index in indices]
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
        "cosine": map(cosine_text, rows["cosine"].where(changed)),
        "top-1": map(agreement_text, rows["top1_agreement"].where(changed)),
        "drop": (drop_cell(x) * shown for x, shown in zip(scores, changed, strict=True)),
        "<status": (_status(tables, index) for index in indices),
    }


def drop_cell(score: Score | None) -> str:
    return drop_text(score.drop, score) if score else ""


def _status(tables: Tables, index: int) -> str:
    status, _ = tables.measurements[index].shown_status()
    return status if status != "ok" else "busy" * is_busy(tables.measurements[index])


def latency_table(tables: Tables, title: str, indices: list[int], **more: Iterable[str]) -> Table:
    legend = (
        "ms is the median call, and its interval covers this run's noise. 95 calls in 100 are "
        "within p95. Peak is the memory of the whole process."
    )
    if tables.recording.measured_by == "caffe2":
        legend = "ms is the mean call, which is all that the log holds."
    if any(len(tables.measurements[index].timed_samples) > 1 for index in indices):
        legend += " With many samples, ms is the mean call of the median pass through them."
    rounds = [len(tables.measurements[i].turns) for i in noisy_cases(tables) if i in indices]
    note = ""
    if rounds and min(rounds) <= FEW_ROUNDS:
        note = f"Only {min(rounds)} rounds give a wide interval, or none.{how_to_narrow(tables)}"
    columns = latency_columns(tables, indices) | more
    return Table.of(title, columns, note, legend=f"{legend} {error_legend(tables)}".strip())


def error_legend(tables: Tables) -> str:
    if tables.cases["output_error"].isna().all():
        return ""
    if tables.recording.settings.generate:
        return (
            "The error is the share of the next token's probability that moved, or the share of "
            "likeliest tokens that changed (100% less top-1), whichever is larger."
        )
    return (
        "The error is the length of the outputs' difference over the original's length, or for "
        "labels the share that differ. Top-1 is how often the best class is the same. The drop is "
        "the quality that is lost."
    )


def input_line(tables: Tables, index: int) -> str:
    inputs = tables.measurements[index].inputs
    shapes = some((f"{x.name} {'×'.join(map(str, x.shape or ())) or 'scalar'}" for x in inputs), 3)
    flags = next((each.flags for each in inputs if each.flags.startswith("--dim")), "--inputs")
    made_up = [each.name for each in inputs if each.values != "your data"]
    if len(made_up) == len(inputs):
        return f"Inputs: {shapes}, made up. Change them with {flags}."
    return (
        f"Inputs: {shapes}, from your data" + f", but {some(made_up)} made up" * bool(made_up) + "."
    )


def generation_tables(tables: Tables, indices: Iterable[int]) -> list[Table]:
    indices = [i for i in indices if tables.measurements[i].generation and i in tables.measured]
    rows = tables.cases.iloc[indices]
    later = [tables.rows(tables.steps, index)["latency_ms"][1:] for index in indices]
    columns = {
        "<case": (tables.labels[index] for index in indices),
        "prompt": (f"{count:,}" for count in rows["prompt_tokens"]),
        "first token ms": map(number, rows["first_token_ms"]),
        "tokens/s": map(number, rows["tokens_per_s"]),
        "first steps ms": (
            number(each.head(min(END_STEPS, len(each) // 2)).median()) for each in later
        ),
        "last steps ms": (
            number(each.tail(min(END_STEPS, len(each) // 2)).median()) for each in later
        ),
        "cache MB": map(number, rows["cache_mb"]),
    }
    note = "Tokens a second are those after the first, over the whole batch."
    return [Table.of("Generation", columns, legend=note)] if indices else []


def input_table(tables: Tables, index: int) -> Table:
    inputs, rows = tables.measurements[index].inputs, []
    for each in inputs:
        shape = "×".join(map(str, each.shape or ())) or "scalar"
        rows.append([each.name, each.dtype, shape, each.values, each.flags])
    where = f" ({tables.labels[index]})" if len(tables.ids) > 1 else ""
    note = "These are the first sample's shapes." * tables.measurements[index].shapes_vary
    headings = ["<input", "<type", "<shape", "<values", "<change with"]
    return Table(f"Inputs{where}", headings, rows, note, per_case=True, most=MOST_INPUTS)
