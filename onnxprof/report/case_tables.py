"""Tables that several kinds of result show: latency, generation, inputs and experiments."""

from collections.abc import Iterable

from onnxprof.bench import number_format
from onnxprof.bench.number_format import drop_text, interval, number
from onnxprof.bench.statistics import is_busy
from onnxprof.profiler.diagnostics.sweeps import how_to_narrow, noisy_cases
from onnxprof.profiler.experiments import ratio_of, times_ms
from onnxprof.profiler.kernel_text import dims_text
from onnxprof.profiler.tables import Tables
from onnxprof.report.summary import Table, titled
from onnxprof.results.score import Score
from onnxprof.runtime.devices.providers import is_pytorch
from onnxprof.text import some

MAX_INPUTS, MAX_EXPERIMENTS = 8, 8
# A generation's first and last steps are each given as the median of this many.
END_STEPS = 5
# With this many rounds or fewer, their number is what makes an interval wide.
FEW_ROUNDS = 3
ADDED_UP = (
    "~ marks an estimate from the sum of the kernel times, because too few calls were undisturbed."
)
LATENCY_TERMS = {
    "95% interval": "The 95% confidence interval covers only this run's noise.",
    "undisturbed ms": "Undisturbed ms leaves out the calls that other programs slowed down.",
    "p95 ms": "p95 is the time within which 95% of the calls finish. It needs 20 calls.",
    "model load ms": "Model load is the time to create the session.",
    "peak memory MB": "Peak memory is the whole process's, on the host.",
    "no copies ms": "No copies is the latency with inputs and outputs kept on the device.",
    "same top-1": "Same top-1 is how often the highest-scoring class equals the original's.",
    "accuracy loss": "Accuracy loss is how much lower the quality metric is than the original's.",
}


def _latency_columns(tables: Tables, indices: list[int]) -> dict[str, Iterable[str]]:
    rows = tables.cases.iloc[indices]
    # PyTorch runs the unchanged model, so its output error is the only figure that is shown.
    changed = ~rows["provider"].map(lambda name: isinstance(name, str) and is_pytorch(name))
    # On random inputs, an accuracy loss says no more than the error does.
    is_scored = changed & (rows["error_samples"].fillna(1) > 0)
    scores = [tables.measurements[index].score if is_scored[index] else None for index in indices]
    return {
        "<configuration": (tables.labels[index] for index in indices),
        "ms": map(number, rows["latency_ms"]),
        "95% interval": (interval(tables.latencies[index]) for index in indices),
        "undisturbed ms": (undisturbed_cell(tables, index) for index in indices),
        "p95 ms": map(number, rows["p95_ms"]),
        "samples/s": map(number, rows["samples_per_s"]),
        "model load ms": map(number, rows["load_ms"]),
        "peak memory MB": map(number, rows["peak_rss_mb"]),
        "no copies ms": map(number, rows["without_copies_ms"]),
        "output error": map(number_format.small, rows["output_error"]),
        "same top-1": map(number_format.agreement_text, rows["top1_agreement"].where(changed)),
        "accuracy loss": map(drop_cell, scores),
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
    latency = "ms is the median time of a call."
    if tables.recording.measured_by == "caffe2":
        latency = "ms is the mean time of a call, which is all that the log holds."
    if any(len(tables.measurements[index].timed_samples) > 1 for index in indices):
        latency += " With many samples, it is the mean call in the median pass through them."
    notes = []
    rounds = [len(tables.measurements[i].turns) for i in noisy_cases(tables) if i in indices]
    if rounds and min(rounds) <= FEW_ROUNDS:
        notes.append(
            "Some intervals are wide or missing, because a configuration was timed in only "
            f"{min(rounds)} bursts of calls.{how_to_narrow(tables)}"
        )
    if any(undisturbed_cell(tables, index).startswith("~") for index in indices):
        notes.append(ADDED_UP)
    notes += filter(None, [random_inputs_note(tables, indices)])
    columns = _latency_columns(tables, indices) | more
    terms = LATENCY_TERMS | {"ms": latency, "output error": error_legend(tables)}
    return Table.of(title, columns, " ".join(notes), terms=terms)


def random_inputs_note(tables: Tables, indices: Iterable[int]) -> str:
    """Return a note for a table of output errors, if any of them is not from real samples."""
    checked = [i for i in indices if tables.measurements[i].output_error is not None]
    if not (random := [i for i in checked if tables.measurements[i].error_samples == 0]):
        return ""
    which = f" of {some((tables.labels[i] for i in random), 2, '; ')}" * (random != checked)
    return (
        f"The output error{which} was measured on random inputs, so it is not a test of accuracy."
    )


def error_legend(tables: Tables) -> str:
    if tables.cases["output_error"].isna().all():
        return ""
    if tables.recording.settings.generate:
        return (
            "The output error is the share of the next token's probability that moved to other "
            "tokens, or the share of top-1 tokens that changed, whichever is larger."
        )
    return (
        "The output error is the relative L2 error against the original's outputs, so 0.01 is 1%. "
        "For labels, it is the share that differ."
    )


def input_line(tables: Tables, index: int) -> str:
    """Return one sentence on the shapes of a case's inputs, and on where their values came from."""
    inputs = tables.measurements[index].inputs
    shapes = some(f"{feed.name} {dims_text(feed.shape)}" for feed in inputs)
    flags = next((feed.flags for feed in inputs if feed.flags.startswith("--dim")), "--inputs")
    at, case = "", tables.measurements[index].case
    if case.size:
        at, flags = f" (size {case.size})", "--size"
    elif case.dims:
        at, flags = f" ({' '.join(case.dim_sizes)})", "--dim"
    generated = [feed.name for feed in inputs if feed.values != "your data"]
    if len(generated) == len(inputs):
        given = " and your --value" * bool(tables.recording.settings.value)
        return f"Timed on random inputs{given}{at}: {shapes}. Change them with {flags}."
    exceptions = f", with generated values for {some(generated)}" if generated else ""
    return f"Timed on your inputs{at}: {shapes}{exceptions}."


def generation_table(tables: Tables, indices: Iterable[int]) -> Table:
    indices = [i for i in indices if tables.measurements[i].generation and i in tables.measured]
    rows = tables.cases.iloc[indices]
    later = [tables.rows(tables.steps, index)["latency_ms"][1:] for index in indices]
    ends = [(steps, min(END_STEPS, len(steps) // 2)) for steps in later]
    columns = {
        "<configuration": (tables.labels[index] for index in indices),
        "prompt tokens": (f"{count:,}" for count in rows["prompt_tokens"]),
        "first token ms": map(number, rows["first_token_ms"]),
        "tokens/s": map(number, rows["tokens_per_s"]),
        "first steps ms": (number(steps.head(count).median()) for steps, count in ends),
        "last steps ms": (number(steps.tail(count).median()) for steps, count in ends),
        "cache MB": map(number, rows["cache_mb"]),
    }
    steps = (
        "First steps and last steps are the median time per token early and late in a generation."
    )
    terms = {
        "tokens/s": "Tokens/s counts the tokens after the first, over the whole batch.",
        "first steps ms": steps,
        "last steps ms": steps,
        "cache MB": "Cache is the size of the key-value cache.",
    }
    return Table.of("Generation", columns, terms=terms)


def gpu_table(tables: Tables) -> Table:
    indices = [index for index in tables.measured if tables.measurements[index].gpu]
    rows = tables.cases.iloc[indices]
    per_sample_mj = rows["energy_mj"] / rows["batch"].astype(float)
    columns = {
        "<configuration": (tables.labels[index] for index in indices),
        "mJ per call": map(number, rows["energy_mj"]),
        "mJ per sample": map(number, per_sample_mj),
        "power W": map(number, rows["gpu_power_w"]),
        "SM clock MHz": map(number, rows["gpu_sm_mhz"]),
        "°C": map(number, rows["gpu_temperature_c"]),
        "GPU memory MB": map(number, rows["peak_device_mb"]),
    }
    energy = (
        "Energy and power are the whole GPU board's under back-to-back calls, with its idle draw. "
        "They leave out the host."
    )
    terms = {
        "mJ per call": energy,
        "SM clock MHz": "The SM clock is the median over the benchmark.",
    }
    return Table.of("GPU state, and the whole board's energy", columns, terms=terms)


def input_table(tables: Tables, index: int) -> Table:
    measurement, title = tables.measurements[index], titled("Inputs", tables, index)
    rows = [
        [feed.name, feed.dtype, dims_text(feed.shape), feed.values, feed.flags]
        for feed in measurement.inputs
    ]
    note = "These are the first sample's shapes." * measurement.shapes_vary
    headings = ["<input", "<type", "<shape", "<values", "<change with"]
    return Table(title, headings, rows, note, per_case=True, most=MAX_INPUTS)


def experiment_tables(tables: Tables) -> list[Table]:
    """Return a table of the what-if experiments for each case that ran any."""
    indices = [index for index, m in enumerate(tables.measurements) if m.experiments]
    return [_experiment_table(tables, index) for index in indices]


def _experiment_table(tables: Tables, index: int) -> Table:
    measurement, title = tables.measurements[index], titled("Experiments", tables, index)
    experiments = sorted(measurement.experiments, key=lambda experiment: ratio_of(experiment).value)
    columns = {
        "<timed on": (some(experiment.extracted, 1) or "whole calls" for experiment in experiments),
        "<change": (experiment.change for experiment in experiments),
        "ms before": (number(before) for before, _ in map(times_ms, experiments)),
        "ms after": (number(after) for _, after in map(times_ms, experiments)),
        "after / before": map(interval, map(ratio_of, experiments)),
    }
    note = f"These experiments took {measurement.experiments_s:g} s to run."
    legend = "Each row is a change that was timed against the original, interleaved in one process."
    terms = {
        "<timed on": "A layer was extracted from the model and timed alone."
        * any(experiment.extracted for experiment in experiments),
        "after / before": "After / before is a 95% interval, and below 1 is faster.",
    }
    return Table.of(title, columns, note, legend=legend, terms=terms, most=MAX_EXPERIMENTS)
