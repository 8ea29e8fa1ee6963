"""Tables that several kinds of result show: latency, generation, inputs and experiments."""

from collections.abc import Iterable

from onnxprof.bench import number_format
from onnxprof.bench.number_format import drop_text, error_text, interval, number
from onnxprof.bench.statistics import is_busy
from onnxprof.profiler.diagnostics.sweeps import how_to_narrow, noisy_cases
from onnxprof.profiler.experiments import ratio_of, times_ms
from onnxprof.profiler.kernel_text import dims_text
from onnxprof.profiler.tables import Tables
from onnxprof.report.summary import Table, titled
from onnxprof.results.score import Score
from onnxprof.runtime.devices.providers import is_pytorch
from onnxprof.text import some

MOST_INPUTS, MOST_EXPERIMENTS = 8, 8
# A generation's first and last steps are each given as the median of this many.
END_STEPS = 5
# With this many rounds or fewer, their number is what makes an interval wide.
FEW_ROUNDS = 3
ADDED_UP = "~ marks an estimate, the sum of the kernels' times, as too few calls were undisturbed."


def _latency_columns(tables: Tables, indices: list[int]) -> dict[str, Iterable[str]]:
    rows = tables.cases.iloc[indices]
    # PyTorch's outputs are the model's own, so their error tells all that is needed.
    changed = ~rows["provider"].map(lambda name: isinstance(name, str) and is_pytorch(name))
    scores = [tables.measurements[index].score if changed[index] else None for index in indices]
    return {
        "<case": (tables.labels[index] for index in indices),
        "ms": map(number, rows["latency_ms"]),
        "95% interval": (interval(tables.latencies[index]) for index in indices),
        "undisturbed ms": (undisturbed_cell(tables, index) for index in indices),
        "p95 ms": map(number, rows["p95_ms"]),
        "samples/s": map(number, rows["samples_per_s"]),
        "load ms": map(number, rows["load_ms"]),
        "peak MB": map(number, rows["peak_rss_mb"]),
        "no copies ms": map(number, rows["without_copies_ms"]),
        "error": map(error_text, rows["output_error"], rows["error_samples"]),
        "cosine": map(number_format.cosine_text, rows["cosine"].where(changed)),
        "top-1": map(number_format.agreement_text, rows["top1_agreement"].where(changed)),
        "drop": map(drop_cell, scores),
        "<status": (status_cell(tables, index) for index in indices),
    }


def undisturbed_cell(tables: Tables, index: int) -> str:
    """Format a busy case's latency without other programs, with ~ if it is the kernels' sum."""
    text = number(tables.cases["undisturbed_ms"].iloc[index])
    return f"~{text}" if text and not tables.trusted[index] else text


def drop_cell(score: Score | None) -> str:
    return drop_text(score.drop, score) if score else ""


def status_cell(tables: Tables, index: int) -> str:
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
    if any(undisturbed_cell(tables, index).startswith("~") for index in indices):
        note = f"{note} {ADDED_UP}".strip()
    columns = _latency_columns(tables, indices) | more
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
    """Return one sentence on the shapes of a case's inputs, and on where their values came from."""
    inputs = tables.measurements[index].inputs
    shapes = some(f"{feed.name} {dims_text(feed.shape)}" for feed in inputs)
    flags = next((feed.flags for feed in inputs if feed.flags.startswith("--dim")), "--inputs")
    lead = "Inputs"
    if size := tables.measurements[index].case.size:
        lead, flags = f"Inputs (size {size})", "--size"
    made_up = [feed.name for feed in inputs if feed.values != "your data"]
    if len(made_up) == len(inputs):
        return f"{lead}: {shapes}, made up. Change them with {flags}."
    exceptions = f", but {some(made_up)} made up" if made_up else ""
    return f"{lead}: {shapes}, from your data{exceptions}."


def generation_table(tables: Tables, indices: Iterable[int]) -> Table:
    indices = [i for i in indices if tables.measurements[i].generation and i in tables.measured]
    rows = tables.cases.iloc[indices]
    later = [tables.rows(tables.steps, index)["latency_ms"][1:] for index in indices]
    ends = [(steps, min(END_STEPS, len(steps) // 2)) for steps in later]
    columns = {
        "<case": (tables.labels[index] for index in indices),
        "prompt": (f"{count:,}" for count in rows["prompt_tokens"]),
        "first token ms": map(number, rows["first_token_ms"]),
        "tokens/s": map(number, rows["tokens_per_s"]),
        "first steps ms": (number(steps.head(count).median()) for steps, count in ends),
        "last steps ms": (number(steps.tail(count).median()) for steps, count in ends),
        "cache MB": map(number, rows["cache_mb"]),
    }
    note = "Tokens a second are those after the first, over the whole batch."
    return Table.of("Generation", columns, legend=note)


def input_table(tables: Tables, index: int) -> Table:
    measurement, title = tables.measurements[index], titled("Inputs", tables, index)
    rows = [
        [feed.name, feed.dtype, dims_text(feed.shape), feed.values, feed.flags]
        for feed in measurement.inputs
    ]
    note = "These are the first sample's shapes." * measurement.shapes_vary
    headings = ["<input", "<type", "<shape", "<values", "<change with"]
    return Table(title, headings, rows, note, per_case=True, most=MOST_INPUTS)


def experiment_tables(tables: Tables) -> list[Table]:
    """Return a table of the what-if experiments for each case that ran any."""
    indices = [index for index, m in enumerate(tables.measurements) if m.experiments]
    return [_experiment_table(tables, index) for index in indices]


def _experiment_table(tables: Tables, index: int) -> Table:
    measurement, title = tables.measurements[index], titled("Experiments", tables, index)
    experiments = sorted(measurement.experiments, key=lambda experiment: ratio_of(experiment).value)
    columns = {
        "<of": (some(experiment.extracted, 1) or "whole calls" for experiment in experiments),
        "<change": (experiment.change for experiment in experiments),
        "ms before": (number(before) for before, _ in map(times_ms, experiments)),
        "ms after": (number(after) for _, after in map(times_ms, experiments)),
        "after / before": map(interval, map(ratio_of, experiments)),
    }
    note = f"They took {measurement.experiments_s:g} s."
    legend = "Layers were extracted from the model. Both sides were interleaved in one process."
    return Table.of(title, columns, note, legend=legend, most=MOST_EXPERIMENTS)
