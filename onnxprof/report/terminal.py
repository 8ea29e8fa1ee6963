"""A summary for the terminal. Users' names go in as `Text`, so they are never read as markup."""

import io
import re
import textwrap
from collections.abc import Iterator

from rich import box
from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.table import Table as Grid
from rich.text import Text

from onnxprof.profiler.diagnostic import Finding
from onnxprof.report.summary import Summary, Table
from onnxprof.text import printable

WIDTH = 100
# The room that a column of names needs, and that between two columns.
LEAST_TEXT, GAP = 12, 2
BULLET = " - "
_QUOTED = re.compile(r"""(?<!\w)(['"]).*?\1(?!\w)""")


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _wrapped(text: str, width: int, style: str = "", bullet: str = "") -> list[RenderableType]:
    """No line ends inside a word or between quotes, where a copied path would break."""
    held = _QUOTED.sub(lambda quoted: quoted[0].replace(" ", "\0"), printable(text))
    indents = {"initial_indent": bullet, "subsequent_indent": " " * len(bullet)}
    lines = textwrap.wrap(held, width, **indents, break_long_words=False, break_on_hyphens=False)  # type: ignore[arg-type]
    return [_unbroken(line.replace("\0", " "), style) for line in lines]


def _unbroken(text: str, style: str = "") -> Text:
    return Text(printable(text), style, no_wrap=True, overflow="ignore")


def _list(heading: str, items: list[list[RenderableType]]) -> list[RenderableType]:
    return ["", Text(heading, "bold"), *(line for each in items for line in each)] if items else []


def _finding(finding: Finding, width: int) -> list[RenderableType]:
    """Its command has a line to itself, however long."""
    text = f"{finding.where}: " * bool(finding.where) + finding.text
    lines = _wrapped(text + " To test:" * bool(finding.command), width, bullet=BULLET)
    return lines + ([_unbroken(f"   {finding.command}")] if finding.command else [])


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
    for position, column_width in widths.items():
        heading, is_text = table.columns()[position]
        grid.add_column(
            _text(heading),
            justify="left" if is_text else "right",
            overflow="fold",
            width=max(column_width, 1),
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
    for texts, style in ((summary.warnings, "yellow"), (summary.headlines, "bold")):
        parts += ["", *(x for text in texts for x in _wrapped(text, width, style))] * bool(texts)
    for text, command in summary.offers:
        parts += ["", *_wrapped(text, width), _unbroken(f"  {command}")]
    parts += _list("Findings", [_finding(each, width) for each in summary.findings])
    for table in [*summary.overview, *summary.details]:
        parts += draw_table(table, width)
    parts += _list("Not measured", [_wrapped(x, width, "red", BULLET) for x in summary.problems])
    parts += _list("Notes", [_wrapped(x, width, bullet=BULLET) for x in summary.notes])
    footer = [line for text in summary.footer for line in _wrapped(text, width)]
    return Group(*parts, *(["", *footer] if footer else ()))


def plain_text(summary: Summary, width: int = WIDTH) -> str:
    buffer = io.StringIO()
    Console(file=buffer, width=width, color_system=None, force_jupyter=False).print(
        draw(summary, width), crop=False
    )
    lines = [line.rstrip() for line in buffer.getvalue().replace("\xa0", " ").splitlines()]
    return "\n".join(lines + (["", summary.code] if summary.code else []))
