"""A summary for the terminal. Users' names go in as `Text`, so they are never read as markup."""

import io
from collections.abc import Iterator

from rich import box
from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.table import Table as Grid
from rich.text import Text

from onnxprof.report.summary import Summary, Table
from onnxprof.text import printable

WIDTH = 100
# The room that a column of names needs, and that between two columns.
LEAST_TEXT, GAP = 12, 2


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _list(heading: str, items: list[str], style: str = "") -> list[RenderableType]:
    grid = Grid.grid(padding=(0, 1))
    grid.add_column()
    grid.add_column(overflow="fold")
    for item in items:
        grid.add_row(" -", _text(item, style))
    return ["", Text(heading, "bold"), grid] if items else []


def _least_width(table: Table, position: int) -> int:
    """Names may wrap. Numbers never do."""
    heading, is_text = table.columns()[position]
    widest = max((cell_len(row[position]) for row in table.rows), default=0)
    return max(
        min(widest, LEAST_TEXT) if is_text else widest,
        *(min(len(word), LEAST_TEXT) for word in heading.split()),
        1,
    )


def _parts(table: Table, width: int) -> Iterator[list[int]]:
    """The columns of tables that each fit the width. Each repeats the first, which names a row."""
    part = [0]
    for position in range(1, len(table.headings)):
        needed = sum(_least_width(table, each) + GAP for each in (*part, position))
        if needed > width and len(part) > 1:
            yield part
            part = [0]
        part.append(position)
    yield part


def _grid(table: Table, positions: list[int], width: int) -> Grid:
    """Every width is set here, as rich would make room by cropping any column."""
    widths = {position: _least_width(table, position) for position in positions}
    spare = width - sum(widths.values()) - GAP * len(positions)
    wanted = {
        p: max(map(cell_len, [table.columns()[p][0], *(printable(row[p]) for row in table.rows)]))
        for p in positions
    }
    for left, position in enumerate(sorted(positions, key=lambda p: wanted[p] - widths[p])):
        widths[position] += (
            more := min(wanted[position] - widths[position], spare // (len(positions) - left))
        )
        spare -= more
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, header_style="dim", padding=(0, 0, 0, 1))
    for position, own in widths.items():
        heading, is_text = table.columns()[position]
        grid.add_column(
            _text(heading),
            justify="left" if is_text else "right",
            overflow="fold",
            width=max(own, 1),
        )
    for row in table.rows:
        # rich would drop the trailing spaces that line a column up.
        cells = (row[position] for position in positions)
        grid.add_row(
            *(Text(c.replace(" ", "\xa0")) if c.endswith(" ") else _text(c) for c in cells)
        )
    return grid


def draw_table(table: Table, width: int) -> list[RenderableType]:
    table = table.shortened()
    grids = [each for part in _parts(table, width) for each in ("", _grid(table, part, width))][1:]
    under = [_text(f" {text}", "dim")] if (text := f"{table.note} {table.legend}".strip()) else []
    return ["", _text(table.title, "bold"), *grids, *under]


def draw(summary: Summary, width: int) -> Group:
    parts: list[RenderableType] = [_text(summary.title, "bold"), _text(summary.conditions, "dim")]
    if summary.warnings:
        parts += ["", *(_text(line, "yellow") for line in summary.warnings)]
    if summary.headlines:
        parts += ["", *(_text(line, "bold") for line in summary.headlines)]
    parts += _list("Findings", summary.finding_texts())
    for table in [*summary.overview, *summary.details]:
        parts += draw_table(table, width)
    parts += _list("Not measured", summary.problems, "red") + _list("Notes", summary.notes)
    return Group(*parts, *(["", *map(_text, summary.footer)] if summary.footer else ()))


def plain_text(summary: Summary, width: int = WIDTH) -> str:
    buffer = io.StringIO()
    Console(file=buffer, width=width, color_system=None, force_jupyter=False).print(
        draw(summary, width)
    )
    lines = [line.rstrip() for line in buffer.getvalue().replace("\xa0", " ").splitlines()]
    return "\n".join(lines + (["", summary.code] if summary.code else []))
