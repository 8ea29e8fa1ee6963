"""A profile: how fast each case is, and where its time goes."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import ClassVar

from onnxprof.bench.number_format import number, percent
from onnxprof.profiler.caveats import separate_groups
from onnxprof.profiler.diagnostics.sweeps import crossovers
from onnxprof.profiler.findings import diagnose, findings_table
from onnxprof.profiler.quality_summary import quality_lines, quality_warnings
from onnxprof.profiler.scaling import scaling_table, swept_axes
from onnxprof.profiler.tables import Tables
from onnxprof.report.case_tables import (
    generation_tables,
    input_line,
    input_table,
    latency_table,
)
from onnxprof.report.charts import deployment, sweep, tokens
from onnxprof.report.charts.canvas import Chart
from onnxprof.report.deployment import largest, load_tables, memory_line, memory_tables, rates_held
from onnxprof.report.experiment_tables import experiment_tables
from onnxprof.report.kernel_tables import (
    MOST_COLUMNS,
    MOST_TYPES,
    op_type_table,
    slowest_kernels,
    types_at_a_glance,
)
from onnxprof.report.pytorch import Rivals, rivals
from onnxprof.report.result import Profile
from onnxprof.report.sample_tables import sample_tables, why_none_is_slowest
from onnxprof.report.summary import Summary, Table
from onnxprof.report.view import Frames, View
from onnxprof.results.sweeps import series
from onnxprof.text import some

MOST_GROWTH = 500
MOST_CHARTED_CASES = 32
# The short form has room for this many cases side by side.
GLANCE_COLUMNS = 8
# The details have at most this many tables of each sort.
MOST_TABLES = 4
_MEMORY = {"peak_rss_mb": "Peak memory of the process", "peak_device_mb": "Peak device memory"}
_MEMORY["activations_mb"] = "Activations at their peak"


class ProfileView(View):
    frames: ClassVar[Frames] = View.frames | {"scaling": scaling_table, "findings": findings_table}
    charts_heading, code_heading = "Across the cases", "The next command"

    @cached_property
    def _rivals(self) -> list[Rivals]:
        return list(rivals(self.tables))

    @property
    def _by_module(self) -> list[Rivals]:
        return [each for each in self._rivals if len(each.modules)][:MOST_TABLES]

    def describe(self, summary: Summary) -> None:
        tables = self.tables
        summary.findings = diagnose(tables)
        # A command that is wrapped in a sentence cannot be copied, so the first is repeated.
        summary.code = next((each.command for each in summary.findings if each.command), "")
        summary.headlines = [
            *quality_warnings(tables)[:MOST_TABLES],
            *(
                [x for each in self._rivals[:MOST_TABLES] if (x := each.sentence())]
                or crossovers(tables)
            ),
            *list(rates_held(tables))[:MOST_TABLES],
            *quality_lines(tables)[:MOST_TABLES],
        ]
        if len(self.recording.sources) > 1:
            summary.overview.append(_models(tables))
        summary.overview += generation_tables(tables, tables.measured)
        summary.overview += (loads := load_tables(tables, tables.measured))
        if any(tables.latencies) and not loads:
            summary.overview.append(latency_table(tables, "Latency", list(range(len(tables.ids)))))
        groups = case_groups(tables)[:MOST_TABLES]
        summary.details += [each.table() for each in self._by_module]
        summary.details += [op_type_table(tables, group) for group in groups]
        firsts = [i for group in groups for i in (group[:1] if swept_axes(tables) else group)]
        summary.details += [slowest_kernels(tables, index) for index in firsts[:MOST_TABLES]]
        summary.details += [each for i in largest(tables) for each in memory_tables(tables, i)]
        sampled = [index for index in tables.measured if tables.measurements[index].samples]
        summary.details += sample_tables(tables, sampled[0]) if sampled else []
        summary.notes += filter(None, (why_none_is_slowest(tables, i) for i in sampled[:1]))
        summary.details += experiment_tables(tables)[:MOST_TABLES]
        summary.details += growth_tables(tables, "op_type")[:1] + input_tables(tables)[:MOST_TABLES]

        self._add_glance(summary)

    def _add_glance(self, summary: Summary) -> None:
        tables, timed = self.tables, list(self.tables.timed)
        if timed:
            first = next((each.case for each in summary.findings if each.case in timed), timed[0])
            summary.glance = [
                types_at_a_glance(tables, timed[:GLANCE_COLUMNS]),
                slowest_kernels(tables, timed[0] if first is None else first),
            ]
            summary.leading = summary.glance[:1]
        if self._by_module:
            summary.glance[1] = self._by_module[0].table()
        summary.lines = [memory_line(tables, index) for index in largest(tables)]
        summary.lines += [
            input_line(tables, i) for i in tables.measured if tables.measurements[i].inputs
        ][:1]

    def notes(self) -> Iterable[str]:
        return separate_groups(self.tables)

    def report_tables(self) -> list[Table]:
        tables = self.tables
        types = [op_type_table(tables, group) for group in case_groups(tables)[MOST_TABLES:]]
        growth = growth_tables(tables, "op_type")[1:] + growth_tables(tables, "kernel")
        return [each for each in types if not each.per_case] + growth

    def charts(self) -> list[Chart]:
        tables, axes = self.tables, sweep.curve_axes(self.tables)
        charts = (
            [tokens.steps(tables, generating)] if (generating := tokens.generating(tables)) else []
        )
        charts += [each.chart() for each in self._by_module]
        charts += [deployment.latency_by_rate(tables)] if deployment.paced(tables) else []
        charts += [sweep.curves(tables, axis, rate) for axis in axes for rate in (False, True)]
        groups = [(axis, group) for axis in axes for group in series(tables.timed, axis)]
        charts += [sweep.op_type_curves(tables, *each) for each in groups[:MOST_CHARTED_CASES]]
        if not axes and len(tables.measured) > 1:
            heading = "Latency, with 95% intervals"
            charts.append(sweep.by_case(tables, "latency_ms", heading, "ms per call"))
        rows = tables.cases.iloc[list(tables.measured)]
        return charts + [
            sweep.by_case(tables, column, heading, "MB")
            for column, heading in _MEMORY.items()
            if rows[column].notna().sum() > 1
        ]


VIEW, RESULT = ProfileView, Profile


def case_groups(tables: Tables) -> list[list[int]]:
    """Cases with kernel times that belong side by side: a sweep's, or else one model's."""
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


def _models(tables: Tables) -> Table:
    groups = [rows for _, rows in tables.cases.groupby(["model", "host"], sort=False, dropna=False)]
    good = [rows[rows["status"] == "ok"] for rows in groups]
    hosts, types = len(tables.recording.machines) > 1, tables.op_types.dropna()
    tops = (types[types["case"].isin(ok["case"][:1])][:1].itertuples() for ok in good)
    columns = {
        "<model": (rows["model"].iloc[0] for rows in groups),
        "<host": (some(rows["host"].dropna()) if hosts else "" for rows in groups),
        "least ms": (number(ok["latency_ms"].min()) for ok in good),
        "most samples/s": (number(ok["samples_per_s"].max()) for ok in good),
        "GMAC/sample": (number((ok["macs"] / ok["batch"] / 1e9).min()) for ok in good),
        "<mostly": (some(f"{row.op_type} {percent(row.share)}" for row in top) for top in tops),
        "cases ok": (f"{len(ok)} of {len(rows)}" for ok, rows in zip(good, groups, strict=True)),
    }
    return Table.of("Models", columns)


def growth_tables(tables: Tables, level: str) -> list[Table]:
    scaling, growth = scaling_table(tables), []
    each, scaling = "type" if level == "op_type" else "layer", scaling[scaling["level"] == level]
    for (name, axis), group in scaling.groupby(["series", "axis"], sort=False):
        fits, unit = group[:MOST_GROWTH], "sample" if axis == "batch" else "unit"
        columns = {
            f"<{each}": fits["name"],
            "fixed ms": map(number, fits["fixed_ms"]),
            f"ms per {unit}": map(number, fits["per_unit_ms"]),
            "<growth": fits["growth"].fillna(""),
        }
        note = f"All {len(group):,} rows are in scaling.csv." * (len(group) > MOST_GROWTH)
        legend = f"Each time is fitted as a fixed cost plus a cost for each {unit}."
        growth.append(
            Table.of(
                f"Growth with {axis}, by {each} ({name})",
                columns,
                note,
                legend=legend,
                most=MOST_TYPES,
            )
        )
    return growth


def input_tables(tables: Tables) -> list[Table]:
    """For the first case of each model and phase."""
    firsts: dict[tuple[str, str], int] = {}
    for index, measurement in enumerate(tables.measurements):
        if measurement.inputs and (measurement.generation or not measurement.case.generate):
            firsts.setdefault((measurement.case.model, measurement.case.phase), index)
    return [input_table(tables, index) for index in firsts.values()]
