"""The report: one HTML file that asks for nothing from the network."""

import base64
import gzip
import itertools
import json
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from onnxprof.analysis.comparison import changes_table, comparison_table
from onnxprof.analysis.tables import Tables
from onnxprof.report import page_tables
from onnxprof.report.charts import case, decisions, sweep
from onnxprof.report.charts import rates as operators
from onnxprof.report.charts.canvas import Chart, inline_svg
from onnxprof.report.kinds.profile import growth_tables, input_table
from onnxprof.report.summary import Summary
from onnxprof.results.case import series

ASSETS = Path(__file__).parent / "assets"
MOST_TYPE_CHARTS = 8
# Past this many cases, drawing each one's charts takes longer than anyone will wait.
MOST_CHARTED_CASES = 32


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(ASSETS)
    return jinja2.Environment(
        loader=loader,
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )


def notebook_html(summary: Summary) -> str:
    return str(_templates().get_template("parts.html").module.notebook(summary))  # type: ignore[attr-defined]


def report_html(tables: Tables, summary: Summary) -> str:
    serial = itertools.count()

    def figures(charts: list[Chart]) -> list[tuple[str, Markup]]:
        return [
            (chart.get_suptitle(), Markup(inline_svg(chart, str(next(serial))))) for chart in charts
        ]

    recording, template = tables.recording, _templates().get_template("case.html")
    search = recording.search
    first = (
        search.best
        if search and search.best is not None
        else next(iter(tables.timed or tables.measured), 0)
    )
    charted = {first, *list(tables.measured)[:MOST_CHARTED_CASES]}
    cases = []
    for index, measurement in enumerate(tables.measurements):
        html = template.render(
            measurement=measurement,
            facts=page_tables.facts(tables, index),
            figures=figures(_case_charts(tables, index) if index in charted else []),
            uncharted=index in tables.measured and index not in charted,
            shares=page_tables.share_lists(tables, index),
            modules=page_tables.module_tree(tables, index),
            memory=page_tables.memory(tables, index),
            inputs=input_table(tables, index) if measurement.inputs else None,
            folded=page_tables.folded(measurement),
        )
        cases.append({"html": html, "kernels": page_tables.kernel_columns(tables, index)})
    packed = gzip.compress(json.dumps(cases, separators=(",", ":")).encode(), 6, mtime=0)
    return (
        _templates()
        .get_template("report.html")
        .render(
            summary=summary,
            recording=recording,
            figures=figures(_overview_charts(tables)),
            growth=growth_tables(tables, "kernel")[:2] if recording.kind == "profile" else [],
            memory=figures(_memory_charts(tables)),
            options=list(zip(tables.labels, (m.status for m in tables.measurements), strict=True)),
            first=first,
            first_html=Markup(cases[first]["html"]),
            environment=page_tables.environment(tables),
            data=base64.b64encode(packed).decode(),
            style=Markup((ASSETS / "report.css").read_text(encoding="utf-8")),
            script=Markup((ASSETS / "report.js").read_text(encoding="utf-8")),
        )
    )


def _overview_charts(tables: Tables) -> list[Chart]:
    kind = tables.recording.kind
    if not any(tables.latencies[index] for index in tables.measured):
        return []
    if kind == "tune":
        return [decisions.frontier_chart(tables)]
    charts: list[Any] = []
    if kind == "compare":
        charts += (
            [decisions.ratios(tables)] if comparison_table(tables)["ratio"].notna().any() else []
        )
        return charts + [
            decisions.changes(tables, level)
            for level in dict.fromkeys(changes_table(tables)["level"])
        ]
    if kind == "ops":
        if (rows := operators.timed(tables)).empty:
            return []
        charts += [operators.rates(tables), *operators.rooflines(tables)]
        return charts + [
            operators.threads(tables, each)
            for each in (False, True)
            if rows["threads"].nunique() > 1
        ]
    axes = sweep.curve_axes(tables)
    charts += [
        sweep.curves(tables, axis, throughput) for axis in axes for throughput in (False, True)
    ]
    groups = [(axis, group) for axis in axes for group in series(tables.timed, axis)]
    charts += [sweep.op_type_curves(tables, *each) for each in groups[:MOST_TYPE_CHARTS]]
    if not axes and len(tables.measured) > 1:
        charts.append(
            sweep.by_case(tables, "latency_ms", "Latency, with 95% intervals", "ms per call")
        )
    return charts


def _memory_charts(tables: Tables) -> list[Chart]:
    rows = tables.cases.iloc[list(tables.measured)]
    titles = {"peak_rss_mb": "Peak memory of the process", "peak_device_mb": "Peak device memory"}
    return [
        sweep.by_case(tables, column, title, "MB")
        for column, title in titles.items()
        if tables.recording.kind == "profile" and rows[column].notna().sum() > 1
    ]


def _case_charts(tables: Tables, index: int) -> list[Chart]:
    charts = []
    if index in tables.timed and not tables.measurements[index].operator:
        charts.append(case.layers(tables, index))
        charts += [case.roofline(tables, index)] if len(case.rated(tables, index)) else []
    if len(tables.measurements[index].turns) > 1:
        charts.append(case.timeline(tables, index))
    return charts
