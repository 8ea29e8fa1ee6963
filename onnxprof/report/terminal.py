"""A summary for the terminal. Users' names go in as `Text`, so they are never read as markup."""

import io

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table as Grid
from rich.text import Text

from onnxprof.report.summary import Summary, Table
from onnxprof.text import printable

WIDTH = 100


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _list(heading: str, items: list[str], style: str = "") -> list[RenderableType]:
    grid = Grid.grid(padding=(0, 1))
    grid.add_column()
    grid.add_column(overflow="fold")
    for item in items:
        grid.add_row(" -", _text(item, style))
    return ["", Text(heading, "bold"), grid] if items else []


def draw_table(table: Table) -> list[RenderableType]:
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, header_style="dim", padding=(0, 0, 0, 1))
    for position, (heading, is_text) in enumerate(table.columns()):
        # Names may wrap. Numbers never do.
        least = None if is_text else max(len(row[position]) for row in table.rows)
        grid.add_column(
            _text(heading), justify="left" if is_text else "right", overflow="fold", min_width=least
        )
    for row in table.rows:
        # rich would drop the trailing spaces that line a column up.
        grid.add_row(
            *(
                _text(cell) if not cell.endswith(" ") else Text(cell.replace(" ", "\xa0"))
                for cell in row
            )
        )
    return [
        "",
        _text(table.title, "bold"),
        grid,
        *([_text(f" {table.note}", "dim")] if table.note else []),
    ]


def draw(summary: Summary) -> Group:
    parts: list[RenderableType] = [_text(summary.title, "bold"), _text(summary.conditions, "dim")]
    if summary.warnings:
        parts += ["", *(_text(line, "yellow") for line in summary.warnings)]
    if summary.headlines:
        parts += ["", *(_text(line, "bold") for line in summary.headlines)]
    parts += _list("Findings", summary.finding_texts())
    for table in [*summary.overview, *summary.details]:
        parts += draw_table(table)
    parts += _list("Not measured", summary.problems, "red") + _list("Notes", summary.notes)
    return Group(*parts)


def plain_text(summary: Summary) -> str:
    buffer = io.StringIO()
    Console(file=buffer, width=WIDTH, color_system=None, force_jupyter=False).print(draw(summary))
    lines = [line.rstrip() for line in buffer.getvalue().replace("\xa0", " ").splitlines()]
    return "\n".join(lines + (["", summary.code] if summary.code else []))
