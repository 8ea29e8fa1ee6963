"""Renders report.html, a single file that loads nothing from the network."""

import base64
import gzip
import itertools
import json
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from onnxprof.profiler.caveats import case_caveats
from onnxprof.profiler.tables import Tables
from onnxprof.report import page_tables
from onnxprof.report.charts import case
from onnxprof.report.charts.canvas import Chart
from onnxprof.report.charts.svg import inline_svg
from onnxprof.report.flame_graph import flame_graph
from onnxprof.report.icicle import icicle
from onnxprof.report.summary import Summary, Table, has_latency
from onnxprof.report.view import View

ASSETS = Path(__file__).parent / "assets"
SCRIPTS = ("state", "tables", "kernels", "cases", "marks", "report")
# Past this many cases, drawing each one's charts takes longer than anyone will wait.
MOST_CHARTED_CASES = 32
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(ASSETS),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
)


def notebook_html(summary: Summary) -> str:
    macros: Any = _TEMPLATES.get_template("parts.html").module
    return str(macros.notebook(summary))


def table_html(table: Table) -> str:
    macros: Any = _TEMPLATES.get_template("parts.html").module
    return f'<div class="tex2jax_ignore mathjax_ignore">{macros.table(table)}</div>'


def _figures(charts: Iterable[Chart | None], serial: Iterator[int]) -> list[tuple[str, ...]]:
    """Return the title, SVG and caption of each chart. `serial` numbers them within a page."""
    return [
        (chart.get_suptitle(), Markup(inline_svg(chart, str(next(serial)))), chart.caption)
        for chart in filter(None, charts)
    ]


def _page(template: str, command: str, summary: Summary, **values: Any) -> str:
    style = (ASSETS / "report.css").read_text(encoding="utf-8")
    script = "".join((ASSETS / f"{name}.js").read_text(encoding="utf-8") for name in SCRIPTS)
    values |= {"style": Markup(style), "script": Markup(script)}
    return _TEMPLATES.get_template(template).render(values, command=command, summary=summary)


def history_html(summary: Summary, sections: list[tuple[str, list[Chart], Table]]) -> str:
    serial = itertools.count()
    drawn = [(name, _figures(charts, serial), table) for name, charts, table in sections]
    return _page("history.html", "history", summary, sections=drawn)


def report_html(view: View) -> str:
    figures = partial(_figures, serial=itertools.count())
    tables, best = view.tables, view.deliverable()
    first = next(iter(tables.timed or tables.measured), 0) if best.case is None else best.case
    charted = {first, *list(tables.measured)[:MOST_CHARTED_CASES]}
    cases = []
    for index, measurement in enumerate(tables.measurements):
        html = _TEMPLATES.get_template("case.html").render(
            measurement=measurement,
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
        view=view,
        snippets=best.snippets,
        figures=figures(view.charts() if has_latency(tables) else []),
        flame_graph=flame_graph(tables),
        more_tables=[table for table in view.report_tables() if table.rows],
        options=list(zip(tables.labels, tables.cases["status"], strict=True)),
        first=first,
        first_html=Markup(cases[first]["html"]),
        environment=page_tables.environment(tables),
        data=base64.b64encode(packed).decode(),
    )


def _case_charts(tables: Tables, index: int) -> Iterator[Chart | None]:
    measurement = tables.measurements[index]
    if not measurement.operator:
        yield from (case.kernel_times(tables, index), case.roofline(tables, index))
    yield from (case.live_memory(tables, index), case.sample_latencies(tables, index))
    if len(measurement.turns) > 1:
        yield case.timeline(tables, index)
