"""The view of a profile: how fast each case is, and where its time goes."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar

from onnxprof.bench.number_format import number
from onnxprof.profiler.caveats import separate_groups
from onnxprof.profiler.diagnostics.sweeps import crossovers
from onnxprof.profiler.findings import diagnose, findings_table
from onnxprof.profiler.quality_summary import quality_lines, quality_warnings
from onnxprof.profiler.scaling import scaling_table, swept_axes
from onnxprof.profiler.tables import Tables
from onnxprof.report import case_tables, deployment, kernel_tables
from onnxprof.report.breakdowns import breakdown_tables, kind_table
from onnxprof.report.charts import models, sweep
from onnxprof.report.charts.canvas import Chart
from onnxprof.report.kernel_tables import MOST_COLUMNS, MOST_TYPES, op_type_table, slowest_kernels
from onnxprof.report.model_tables import kinds_of_models, models_table, quickest_cases
from onnxprof.report.pytorch import PyTorchPair, pytorch_pairs
from onnxprof.report.result import Profile
from onnxprof.report.sample_tables import sample_tables, why_none_is_slowest
from onnxprof.report.summary import TRY_FIX, Step, Summary, Table
from onnxprof.report.view import Frames, View
from onnxprof.results.sweeps import series

MOST_GROWTH = 500
MOST_CHARTED_SERIES = 32
# Without --verbose, the terminal has room for this many cases side by side.
GLANCE_COLUMNS = 8
# The details have at most this many tables of each sort.
MOST_TABLES = 4
_MEMORY = {"peak_rss_mb": "Peak memory of the process", "peak_device_mb": "Peak device memory"}
_MEMORY["activations_mb"] = "Activations at their peak"


class ProfileView(View):
    frames: ClassVar[Frames] = View.frames | {"scaling": scaling_table, "findings": findings_table}

    @cached_property
    def _pytorch_pairs(self) -> list[PyTorchPair]:
        return list(pytorch_pairs(self.tables))

    @property
    def _has_several_models(self) -> bool:
        return len(self.recording.sources) > 1

    @property
    def _pairs_with_modules(self) -> list[PyTorchPair]:
        return [pair for pair in self._pytorch_pairs if len(pair.modules)][:MOST_TABLES]

    def summarize(self) -> Summary:
        tables, summary = self.tables, self.start_summary(separate_groups(self.tables))
        summary.findings = diagnose(tables)
        # A command that is wrapped in a sentence cannot be copied, so the first is repeated.
        summary.steps = [Step(TRY_FIX, x.command) for x in summary.findings if x.command][:1]
        against_pytorch = [pair.sentence() for pair in self._pytorch_pairs[:MOST_TABLES]]
        summary.failures = quality_warnings(tables)[:MOST_TABLES]
        summary.answer = [
            *(list(filter(None, against_pytorch)) or crossovers(tables)),
            *list(deployment.rate_sentences(tables))[:MOST_TABLES],
        ]
        summary.evidence = quality_lines(tables)[:MOST_TABLES]
        if self._has_several_models:
            summary.overview += [models_table(tables), kinds_of_models(tables)]
        load = deployment.load_table(tables)
        summary.overview += [case_tables.generation_table(tables, tables.measured), load]
        if any(tables.latencies) and not load.rows:
            every_case = list(range(len(tables.ids)))
            summary.overview.append(case_tables.latency_table(tables, "Latency", every_case))
        self._add_details(summary)
        self._add_glance(summary)
        return summary

    def _add_details(self, summary: Summary) -> None:
        tables, groups = self.tables, _case_groups(self.tables)[:MOST_TABLES]
        firsts = [i for group in groups for i in (group[:1] if swept_axes(tables) else group)]
        sampled = [index for index in tables.measured if tables.measurements[index].samples][:1]
        summary.details = [
            *(pair.table() for pair in self._pairs_with_modules),
            *(op_type_table(tables, group) for group in groups),
            *(slowest_kernels(tables, index) for index in firsts[:MOST_TABLES]),
            *(table for index in firsts[:MOST_TABLES] for table in breakdown_tables(tables, index)),
            *(deployment.memory_table(tables, index) for index in deployment.largest_case(tables)),
            *(table for index in sampled for table in sample_tables(tables, index)),
            *case_tables.experiment_tables(tables)[:MOST_TABLES],
            *_growth_tables(tables, "op_type")[:1],
            *_input_tables(tables)[:MOST_TABLES],
        ]
        summary.notes += filter(None, (why_none_is_slowest(tables, index) for index in sampled))

    def _add_glance(self, summary: Summary) -> None:
        tables, timed = self.tables, list(self.tables.timed)
        if timed:
            of_findings = (i for finding in summary.findings for i in timed if i == finding.case)
            types = kernel_tables.types_at_a_glance(tables, timed[:GLANCE_COLUMNS])
            kinds = kind_table(tables, first := next(of_findings, timed[0]), brief=True)
            summary.glance = [types, kinds, slowest_kernels(tables, first, brief=True)]
            if self._has_several_models:
                summary.glance = []
        if self._pairs_with_modules:
            summary.glance[1:] = [self._pairs_with_modules[0].table()]
        summary.lines = [deployment.memory_line(tables, i) for i in deployment.largest_case(tables)]
        with_inputs = [index for index in tables.measured if tables.measurements[index].inputs]
        summary.lines += [case_tables.input_line(tables, index) for index in with_inputs[:1]]

    def report_tables(self) -> list[Table]:
        tables = self.tables
        types = [op_type_table(tables, group) for group in _case_groups(tables)[MOST_TABLES:]]
        growth = _growth_tables(tables, "op_type")[1:] + _growth_tables(tables, "kernel")
        return [table for table in types if not table.per_case] + growth

    def charts(self) -> Iterator[Chart | None]:
        tables, axes = self.tables, sweep.curve_axes(self.tables)
        if self._has_several_models:
            yield models.stacked_times(tables, "kind", quickest_cases(tables))
            yield models.latency_against_macs(tables)
        yield sweep.token_steps(tables, tables.measured)
        yield from (pair.chart() for pair in self._pairs_with_modules)
        yield sweep.latency_by_rate(tables)
        yield from (sweep.curves(tables, axis, rate) for axis in axes for rate in (False, True))
        for axis, group in sweep.timed_series(tables)[:MOST_CHARTED_SERIES]:
            yield sweep.op_type_curves(tables, axis, group)
        if not axes and len(tables.measured) > 1:
            yield sweep.by_case(tables, "latency_ms", "Latency, with 95% intervals", "ms per call")
        for column, heading in _MEMORY.items():
            if tables.cases[column].iloc[list(tables.measured)].count() > 1:
                yield sweep.by_case(tables, column, heading, "MB")


VIEW, RESULT = ProfileView, Profile


def _case_groups(tables: Tables) -> list[list[int]]:
    """Return lists of case indices to show side by side in one table.

    Cases that differ only in the first swept setting go together. The rest are grouped by model.
    """
    axes = swept_axes(tables)
    groups = series(tables.timed, axes[0]) if axes else []
    rest: dict[str, list[int]] = defaultdict(list)
    for index in sorted(tables.timed.keys() - {index for group in groups for index in group}):
        rest[tables.timed[index].model].append(index)
    return [
        group[start : start + MOST_COLUMNS]
        for group in [*groups, *rest.values()]
        for start in range(0, len(group), MOST_COLUMNS)
    ]


def _growth_tables(tables: Tables, level: str) -> list[Table]:
    """Tabulate how the time of each operator type, or of each kernel, grows with a swept size."""
    scaling, growth = scaling_table(tables), []
    noun, scaling = "type" if level == "op_type" else "layer", scaling[scaling["level"] == level]
    for (name, axis), group in scaling.groupby(["series", "axis"], sort=False):
        fits = group[:MOST_GROWTH]
        unit, count = {"batch": ("sample", 1), "size": ("megapixel", 1e6)}.get(
            str(axis), ("unit", 1)
        )
        columns = {
            f"<{noun}": fits["name"],
            "fixed ms": map(number, fits["fixed_ms"]),
            f"ms per {unit}": map(number, fits["per_unit_ms"] * count),
            "<growth": fits["growth"].fillna(""),
        }
        note = f"All {len(group):,} rows are in scaling.csv." * (len(group) > MOST_GROWTH)
        legend = f"Each time is fitted as a fixed cost plus a cost for each {unit}."
        title = f"Growth with {axis}, by {noun} ({name})"
        growth.append(Table.of(title, columns, note, legend=legend, most=MOST_TYPES))
    return growth


def _input_tables(tables: Tables) -> list[Table]:
    """Return a table of inputs for the first case of each model and generation phase."""
    firsts: dict[tuple[str, str], int] = {}
    for index, measurement in enumerate(tables.measurements):
        if measurement.inputs and (measurement.generation or not measurement.case.generate):
            firsts.setdefault((measurement.case.model, measurement.case.phase), index)
    return [case_tables.input_table(tables, index) for index in firsts.values()]
