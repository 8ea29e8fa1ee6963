"""The view of a profile: how fast each case is, and where its time goes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import ClassVar

from onnxprof.bench.number_format import number, percent
from onnxprof.profiler.diagnostic import Finding
from onnxprof.profiler.diagnostics.sweeps import crossovers
from onnxprof.profiler.findings import diagnose, findings_table
from onnxprof.profiler.quality_summary import quality_lines, quality_warnings
from onnxprof.profiler.scaling import scaling_table, swept_axes
from onnxprof.profiler.tables import Tables
from onnxprof.profiler.tune_command import tune_command
from onnxprof.report import case_tables, deployment, kernel_tables
from onnxprof.report.breakdowns import breakdown_tables, kind_table
from onnxprof.report.charts import case, models, sweep
from onnxprof.report.charts.canvas import Chart
from onnxprof.report.kernel_tables import MAX_TYPES, op_type_table, slowest_kernels
from onnxprof.report.model_tables import kinds_of_models, models_table, quickest_cases
from onnxprof.report.page_tables import case_groups
from onnxprof.report.pytorch import PyTorchPair, pytorch_pairs
from onnxprof.report.result import Profile
from onnxprof.report.sample_tables import sample_tables, why_none_is_slowest
from onnxprof.report.summary import Step, Summary, Table, has_latency
from onnxprof.report.view import Frames, View
from onnxprof.results.case import SETTING_AXES
from onnxprof.results.sweeps import varying
from onnxprof.runtime.devices.providers import is_pytorch, provider_named

# An operator type with less of the time than this is not named in the answer.
MAIN_SHARE = 0.1
MAX_GROWTH = 500
MAX_CHARTED_SERIES = 32
# Without --verbose, the terminal has room for this many cases side by side.
GLANCE_COLUMNS = 8
# The details have at most this many tables of each sort.
MAX_TABLES = 4
_MEMORY = {
    "peak_rss_mb": "Peak memory of the process",
    "peak_device_mb": "Peak device memory",
    "activations_mb": "Activations at their peak",
}
# For a swept axis: the unit in which its growth is given, and how much of the axis that is.
_GROWTH_UNITS = {"batch": ("sample", 1), "size": ("megapixel", 1e6)}
_RANDOM_ARRIVALS = (
    "Calls arrive at random times, so some must queue. A rate is overloaded if its queue keeps "
    "growing."
)
_NARROW_THE_RATE = Step(
    "To find the limit, test values of --rate a little below what the model served when it was "
    "overloaded. To raise it, serve several calls at once with --workers."
)
_SWEEPS = {"batching", *(axis.name for axis in SETTING_AXES)}


class ProfileView(View):
    opens_with_modules = True
    frames: ClassVar[Frames] = View.frames | {"scaling": scaling_table, "findings": findings_table}

    @cached_property
    def _pytorch_pairs(self) -> list[PyTorchPair]:
        return list(pytorch_pairs(self.tables))

    @property
    def _has_several_models(self) -> bool:
        return len(self.recording.sources) > 1

    @property
    def _pairs_with_modules(self) -> list[PyTorchPair]:
        return [pair for pair in self._pytorch_pairs if len(pair.modules)][:MAX_TABLES]

    def summarize(self) -> Summary:
        tables, summary = self.tables, self.start_summary()
        findings = diagnose(tables)
        # What a sweep shows is what its user asked, so that stands in the answer.
        of_sweep = [found for found in findings if found.cause in _SWEEPS and not found.where][:1]
        summary.findings = [found for found in findings if found not in of_sweep]
        summary.failures = quality_warnings(tables)[:MAX_TABLES]
        pairs = self._pytorch_pairs[:MAX_TABLES]
        against_pytorch = [text for pair in pairs if (text := pair.sentence())]
        of_providers = against_pytorch or crossovers(tables)
        summary.measured = "" if of_providers else _latency_sentence(tables)
        summary.answer = [
            *of_providers,
            *list(deployment.rate_sentences(tables))[:MAX_TABLES],
            *(found.text for found in of_sweep),
        ]
        summary.evidence = [text for pair in pairs[:1] for text in pair.largest_gains()]
        summary.evidence += [_RANDOM_ARRIVALS] * any(x.rate for x in tables.measured.values())
        summary.evidence += quality_lines(tables)[:MAX_TABLES]
        summary.steps = self._steps(findings)
        if any(m.overload for m in tables.measurements):
            summary.steps.insert(0, _NARROW_THE_RATE)
        if self._has_several_models:
            summary.overview += [models_table(tables), kinds_of_models(tables)]
        load = deployment.load_table(tables)
        summary.overview += [case_tables.generation_table(tables, tables.measured), load]
        if any(tables.latencies) and not load.rows:
            every_case = list(range(len(tables.ids)))
            summary.overview.append(case_tables.latency_table(tables, "Latency", every_case))
        summary.overview.append(case_tables.gpu_table(tables))
        self._add_details(summary)
        self._add_glance(summary)
        return summary

    def _steps(self, findings: list[Finding]) -> list[Step]:
        """Return the `tune` command of the first finding that has one, or else a general one."""
        tables = self.tables
        runtime = [i for i, x in tables.measured.items() if not is_pytorch(x.provider)]
        general = ((index, tune_command(tables, index, lossy=False)) for index in runtime[:1])
        own = ((x.case, x.command) for x in findings if x.case is not None)
        index, command = next((pair for pair in chain(own, general) if pair[1]), (0, ""))
        if not command:
            return []
        model = f" of {tables.measured[index].model}" * self._has_several_models
        allowed = "with the same outputs"
        if "--max-error" in command:
            # The search tries every provider that was measured, unless the command names one.
            searched = [index] if "--provider" in command else runtime
            names = [tables.measured[i].provider for i in searched]
            lossy = dict.fromkeys(x for name in names for x in provider_named(name).precisions)
            allowed = f"within a relative output error of 5%, which allows {' and '.join(lossy)}"
        return [Step(f"Search for a faster version{model}, {allowed}:", command)]

    def _add_details(self, summary: Summary) -> None:
        tables, groups = self.tables, case_groups(self.tables)[:MAX_TABLES]
        firsts = [i for group in groups for i in (group[:1] if swept_axes(tables) else group)]
        sampled = [index for index in tables.measured if tables.measurements[index].samples][:1]
        summary.details = [
            *(pair.table() for pair in self._pairs_with_modules),
            *(replace(op_type_table(tables, group), per_case=True) for group in groups),
            *(slowest_kernels(tables, index) for index in firsts[:MAX_TABLES]),
            *(table for index in firsts[:MAX_TABLES] for table in breakdown_tables(tables, index)),
            *(deployment.memory_table(tables, index) for index in deployment.largest_case(tables)),
            *(table for index in sampled for table in sample_tables(tables, index)),
            *case_tables.experiment_tables(tables)[:MAX_TABLES],
            *_growth_tables(tables, "op_type")[:1],
            *_input_tables(tables)[:MAX_TABLES],
        ]
        summary.notes += (why_none_is_slowest(tables, index) for index in sampled)

    def _add_glance(self, summary: Summary) -> None:
        tables, timed = self.tables, list(self.tables.timed)
        if timed and not self._has_several_models:
            of_findings = (i for finding in summary.findings for i in timed if i == finding.case)
            types = kernel_tables.types_at_a_glance(tables, timed[:GLANCE_COLUMNS])
            kinds = kind_table(tables, first := next(of_findings, timed[0]), brief=True)
            summary.glance = [types, kinds, slowest_kernels(tables, first, brief=True)]
        if self._pairs_with_modules:
            summary.glance[1:] = [self._pairs_with_modules[0].table()]
        summary.lines = [deployment.memory_line(tables, i) for i in deployment.largest_case(tables)]
        with_inputs = [index for index in tables.measured if tables.measurements[index].inputs]
        summary.lines += [case_tables.input_line(tables, index) for index in with_inputs[:1]]

    def layer_tables(self) -> list[Table]:
        return [pair.table() for pair in self._pairs_with_modules]

    def report_tables(self) -> list[Table]:
        return _growth_tables(self.tables, "op_type")[1:] + _growth_tables(self.tables, "kernel")

    @property
    def opens_with_roofline(self) -> bool:
        return len(self.tables.measured) == 1 and has_latency(self.tables)

    def charts(self) -> Iterator[Chart | None]:
        tables, axes = self.tables, sweep.curve_axes(self.tables)
        timed = list(tables.timed)
        yield sweep.token_steps(tables, tables.measured)
        yield sweep.latency_by_rate(tables)
        if self.opens_with_roofline:
            charts = (case.op_type_bars, case.slowest_layers, case.roofline)
            yield from (draw(tables, min(tables.measured)) for draw in charts)
            return
        yield from (sweep.curves(tables, axis, rate) for axis in axes[:1] for rate in (False, True))
        if is_load_test := any(x.workers for x in tables.measured.values()):
            yield sweep.by_case(
                tables, "served_per_s", "Calls served at each offered rate", "calls per second"
            )
        elif not axes:
            yield sweep.by_case(tables, "latency_ms", "Latency", "ms per call")
        yield from (pair.chart() for pair in self._pairs_with_modules[:1])
        if self._has_several_models:
            yield models.stacked_times(tables, "kind", quickest_cases(tables), as_shares=True)
            yield models.latency_against_macs(tables)
        elif not is_load_test:
            yield models.stacked_times(tables, "op_type", timed[:GLANCE_COLUMNS], as_shares=True)
        yield from (pair.chart() for pair in self._pairs_with_modules[1:])
        yield from (sweep.curves(tables, axis, rate) for axis in axes[1:] for rate in (False, True))
        for axis, group in sweep.timed_series(tables)[:MAX_CHARTED_SERIES]:
            yield sweep.op_type_curves(tables, axis, group)

    def memory_charts(self) -> Iterator[Chart]:
        for column, heading in _MEMORY.items():
            if self.tables.cases[column].iloc[list(self.tables.measured)].count() > 1:
                yield sweep.by_case(self.tables, column, heading, "MB")


VIEW, RESULT = ProfileView, Profile


def _main_types(tables: Tables, index: int) -> str:
    rows, own = tables.rows(tables.op_types, index), kernel_tables.type_labels(tables, [index])
    shares = rows[rows["share"] >= MAIN_SHARE][["op_type", "share"]][:2].to_numpy()
    listed = " and ".join(f"{percent(share)} in {own.get(name, name)}" for name, share in shares)
    return listed and f" Of the time in its kernels, it spends {listed}."


def _latency_sentence(tables: Tables) -> str:
    """Say how long a call takes: for one case, for the start of a sweep, or from least to most."""
    timed = {i: latency.value for i in tables.measured if (latency := tables.latencies[i])}
    if not timed or any(x.workers for x in tables.measured.values()):
        return ""
    if whole := [index for index in timed if tables.measured[index].phase == "generate"]:
        row, label = tables.cases.iloc[whole[0]], f" ({tables.labels[whole[0]]})" * (len(whole) > 1)
        speed = number(row["tokens_per_s"])
        later = f", and then {speed} tokens a second" if speed else ""
        return f"The first token comes after {number(row['first_token_ms'])} ms{later}{label}."
    quickest, slowest = (pick(timed, key=timed.__getitem__) for pick in (min, max))
    least, most = number(timed[quickest]), number(timed[slowest])
    if len(timed) == 1:
        batch = tables.measured[quickest].batch
        text = f"A call takes {least} ms" + (f" at batch {batch}." if batch else ".")
        return text + (_main_types(tables, quickest) if quickest in tables.timed else "")
    first, last = tables.labels[quickest], tables.labels[slowest]
    if varying(tables.measured[index] for index in timed) == {"batch"}:
        return f"A call takes {least} ms at {first}, and {most} ms at {last}."
    return f"The lowest latency is {least} ms a call ({first}), and the highest {most} ms ({last})."


def _growth_tables(tables: Tables, level: str) -> list[Table]:
    """Tabulate how the time of each operator type, or of each kernel, grows with a swept size."""
    scaling, growth = scaling_table(tables), []
    noun, scaling = "type" if level == "op_type" else "layer", scaling[scaling["level"] == level]
    for (name, axis), group in scaling.groupby(["series", "axis"], sort=False):
        fits = group[:MAX_GROWTH]
        unit, count = _GROWTH_UNITS.get(str(axis), ("unit", 1))
        columns = {
            f"<{noun}": fits["name"],
            "fixed ms": map(number, fits["fixed_ms"]),
            f"ms per {unit}": map(number, fits["per_unit_ms"] * count),
            "<growth": fits["growth"].fillna(""),
        }
        note = f"All {len(group):,} rows are in scaling.csv." * (len(group) > MAX_GROWTH)
        legend = f"Each time is fitted as a fixed cost plus a cost for each {unit}."
        title = f"Scaling with {axis}, by {noun} ({name})"
        growth.append(Table.of(title, columns, note, legend=legend, most=MAX_TYPES))
    return growth


def _input_tables(tables: Tables) -> list[Table]:
    """Return a table of inputs for the first case of each model and generation phase."""
    firsts: dict[tuple[str, str], int] = {}
    for index, measurement in enumerate(tables.measurements):
        if measurement.inputs and (measurement.generation or not measurement.case.generate):
            firsts.setdefault((measurement.case.model, measurement.case.phase), index)
    return [case_tables.input_table(tables, index) for index in firsts.values()]
