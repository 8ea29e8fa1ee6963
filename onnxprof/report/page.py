"""Renders report.html, a single file that loads nothing from the network."""

import base64
import gzip
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import msgspec
from markupsafe import Markup

from onnxprof.profiler.caveats import case_caveats
from onnxprof.report import page_tables
from onnxprof.report.charts import case
from onnxprof.report.charts.canvas import Chart
from onnxprof.report.charts.svg import inline_svg
from onnxprof.report.flame_graph import flame_graph
from onnxprof.report.icicle import icicle
from onnxprof.report.kernel_data import kernel_data
from onnxprof.report.summary import TRY_FIX, Summary, Table, has_latency, titled, with_rows
from onnxprof.report.view import View

ASSETS = Path(__file__).parent / "assets"
SCRIPTS = "state tables kernels layout graph inspector cases marks report".split()
STYLES = ("report", "graph")
# Past this many cases, drawing each one's charts takes longer than anyone will wait.
MAX_CHARTED_CASES = 32
OPENING_CHARTS = 3
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(ASSETS),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
)
_TEMPLATES.globals["TRY_FIX"] = TRY_FIX
# The title, SVG and caption of each chart.
_Figures = list[tuple[str, str, str]]


@dataclass(frozen=True)
class GraphView:
    """The interactive graph of one case, which a notebook displays in a frame of its own."""

    html: str

    def _repr_html_(self) -> str:
        return str(_macros("parts.html").frame(self.html))

    def __repr__(self) -> str:
        return "<The model's graph. Display it in a notebook, or open the report's Graph tab.>"


def _macros(template: str) -> Any:
    return _TEMPLATES.get_template(template).module


def notebook_html(summary: Summary) -> str:
    return str(_macros("parts.html").notebook(summary))


def table_html(table: Table) -> str:
    return f'<div class="tex2jax_ignore mathjax_ignore">{_macros("parts.html").table(table)}</div>'


def _figures(charts: Iterable[Chart | None], serial: Iterator[int]) -> _Figures:
    """Draw charts for a page. `serial` numbers them within it."""
    return [
        (chart.heading, Markup(inline_svg(chart, str(next(serial)))), chart.caption)
        for chart in filter(None, charts)
    ]


def _page(template: str, summary: Summary, cases: Iterable[Any] = (), **values: Any) -> str:
    def joined(names: Iterable[str], suffix: str) -> Markup:
        return Markup("".join((ASSETS / f"{x}.{suffix}").read_text("utf-8") for x in names))

    packed = gzip.compress(msgspec.json.encode(list(cases)), 6, mtime=0)
    values |= {"style": joined(STYLES, "css"), "script": joined(SCRIPTS, "js")}
    values |= {"summary": summary, "data": base64.b64encode(packed).decode()}
    return _TEMPLATES.get_template(template).render(values)


def history_html(summary: Summary, sections: list[tuple[str, list[Chart], Table]]) -> str:
    serial = itertools.count()
    drawn = [(name, _figures(charts, serial), table) for name, charts, table in sections]
    return _page("history.html", summary, command="history", sections=drawn)


def graph_view(view: View, index: int) -> GraphView:
    data = _case_data(view, index, {})
    return GraphView(_page("graph.html", view.summary, [data], slots=data["slots"]))


def report_html(view: View) -> str:
    figures = partial(_figures, serial=itertools.count())
    tables, first = view.tables, view.first_case()
    charted = {first, *list(tables.measured)[:MAX_CHARTED_CASES]}
    cases = [
        _case_data(view, index, _slots(view, index, figures, index in charted))
        for index in range(len(tables.ids))
    ]
    charts = figures(view.charts() if has_latency(tables) else [])
    has_layers = any(not tables.measurements[index].operator for index in tables.kernels_of)
    tabs = {
        "overview": True,
        "graph": has_layers,
        "layers": bool(tables.kernels_of),
        "memory": any(measurement.resident for measurement in tables.measurements),
        "details": True,
    }
    details = [table for table in view.summary.details if not table.per_case]
    return _page(
        "report.html",
        view.summary,
        cases,
        command=view.recording.kind.removesuffix("_program"),
        view=view,
        tabs=[name for name, has_content in tabs.items() if has_content],
        snippets=view.deliverable().snippets,
        opening_figures=charts[:OPENING_CHARTS],
        more_figures=charts[OPENING_CHARTS:],
        memory_figures=figures(view.memory_charts()),
        flame_graph=flame_graph(tables),
        layer_tables=with_rows(*view.layer_tables()),
        more_tables=with_rows(*details, *view.report_tables()),
        options=page_tables.case_names(tables),
        first=first,
        slots=cases[first]["slots"] if cases else {},
        environment=page_tables.environment(tables),
    )


def _case_data(view: View, index: int, slots: dict[str, str]) -> dict[str, Any]:
    """Return a case's data for the page's scripts, with its module chart added to `slots`."""
    title = titled("Where the time goes, by module", view.tables, index)
    modules = icicle(view.tables, index)
    chart = str(_macros("case.html").modules(title, modules))
    return kernel_data(view.tables, index, modules) | {"slots": slots | {"modules": chart}}


def _slots(
    view: View, index: int, figures: Callable[[list[Any]], _Figures], is_charted: bool
) -> dict[str, str]:
    """Return the HTML for each other part of the page that follows the selected case."""
    tables, measurement = view.tables, view.tables.measurements[index]
    macros = _macros("case.html")

    def drawn(*charts: Callable[..., Chart | None]) -> _Figures:
        return figures([draw(tables, index) for draw in charts if is_charted])

    of_layers = [case.kernel_times, *[case.roofline] * (not view.opens_with_roofline)]
    of_calls = [case.sample_latencies, *[case.timeline] * (len(measurement.turns) > 1)]
    totals, facts = page_tables.total_tables(tables, index), page_tables.facts(tables, index)
    slots = {
        "notes": macros.notes(measurement, case_caveats(tables, index, view.checks)),
        "charts": macros.charts([] if measurement.operator else drawn(*of_layers), is_charted),
        "totals": macros.totals(totals, page_tables.folded(measurement)),
        "memory": macros.block(drawn(case.live_memory), page_tables.memory_tables(tables, index)),
        "calls": macros.block(drawn(*of_calls), page_tables.call_tables(tables, index), facts),
    }
    return {name: str(markup) for name, markup in slots.items()}
