"""The report: one HTML file that asks for nothing from the network."""

import base64
import gzip
import itertools
import json
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from onnxprof.profiler.caveats import case_caveats
from onnxprof.profiler.tables import Tables
from onnxprof.report import page_tables
from onnxprof.report.charts import case, deployment, samples
from onnxprof.report.charts.canvas import Chart
from onnxprof.report.charts.svg import inline_svg
from onnxprof.report.flame_graph import flame_graph
from onnxprof.report.icicle import icicle
from onnxprof.report.summary import Summary, Table
from onnxprof.report.view import View

ASSETS = Path(__file__).parent / "assets"
SCRIPTS = ("state", "tables", "kernels", "cases", "marks", "report")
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


def _figures(charts: list[Chart], serial: Iterator[int]) -> list[tuple[str, Markup, str]]:
    return [
        (chart.get_suptitle(), Markup(inline_svg(chart, str(next(serial)))), chart.caption)
        for chart in charts
    ]


def _page(template: str, command: str, summary: Summary, **values: Any) -> str:
    style = (ASSETS / "report.css").read_text(encoding="utf-8")
    script = "".join((ASSETS / f"{name}.js").read_text(encoding="utf-8") for name in SCRIPTS)
    values |= {
        "command": command,
        "summary": summary,
        "style": Markup(style),
        "script": Markup(script),
    }
    return _templates().get_template(template).render(values)


def history_html(summary: Summary, sections: list[tuple[str, list[Chart], Table]]) -> str:
    serial = itertools.count()
    drawn = [(name, _figures(charts, serial), table) for name, charts, table in sections]
    return _page("history.html", "history", summary, sections=drawn)


def report_html(view: View) -> str:
    figures = partial(_figures, serial=itertools.count())
    tables, first = view.tables, view.first_case()
    template = _templates().get_template("case.html")
    has_latency = any(tables.latencies[index] for index in tables.measured)
    charted = {first, *list(tables.measured)[:MOST_CHARTED_CASES]}
    cases = []
    for index, measurement in enumerate(tables.measurements):
        html = template.render(
            measurement=measurement,
            status=measurement.shown_status(),
            facts=page_tables.facts(tables, index),
            figures=figures(_case_charts(tables, index) if index in charted else []),
            uncharted=index in tables.measured and index not in charted,
            shares=page_tables.share_lists(tables, index),
            icicle=icicle(tables, index),
            tables=page_tables.case_tables(tables, index),
            notes=case_caveats(tables, index, view.checks),
            folded=page_tables.folded(measurement),
        )
        kernels, folded = page_tables.kernel_columns(tables, index), dict(measurement.folded)
        cases.append({"html": html, "kernels": kernels, "folded": list(folded)})
    packed = gzip.compress(json.dumps(cases, separators=(",", ":")).encode(), 6, mtime=0)
    return _page(
        "report.html",
        view.recording.kind.removesuffix("_program"),
        view.summary,
        recording=view.recording,
        charts_heading=view.charts_heading,
        code_heading=view.code_heading,
        other_languages=view.other_languages(),
        figures=figures(view.charts() if has_latency else []),
        flame_graph=flame_graph(tables),
        more_tables=view.report_tables(),
        options=list(zip(tables.labels, tables.cases["status"], strict=True)),
        first=first,
        first_html=Markup(cases[first]["html"]),
        environment=page_tables.environment(tables),
        data=base64.b64encode(packed).decode(),
    )


def _case_charts(tables: Tables, index: int) -> list[Chart]:
    charts = []
    if index in tables.timed and not tables.measurements[index].operator:
        charts.append(case.layers(tables, index))
        charts += [case.roofline(tables, index)] if len(case.rated(tables, index)) else []
    if tables.measurements[index].alive:
        charts.append(deployment.live_memory(tables, index))
    if tables.measurements[index].samples_ms():
        charts.append(samples.spread(tables, index))
    if len(tables.measurements[index].turns) > 1:
        charts.append(case.timeline(tables, index))
    return charts
