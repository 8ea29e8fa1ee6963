"""Draws a summary in the terminal, using rich.

Names that come from the user or the model are wrapped in `Text`, so rich does not parse them as
markup.
"""

import io
import re
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.table import Table as Grid
from rich.text import Text

from onnxprof.profiler.diagnostic import Finding
from onnxprof.report.summary import TRY_FIX, Step, Summary, Table, Tone, prefixed
from onnxprof.text import counted, printable

WIDTH = 100
# The room that a column of names needs, and that between two columns.
MIN_TEXT, GAP = 12, 2
# A heading is only broken inside a word that is longer than this.
LONGEST_WORD = 40
BULLET = " - "
_STYLES = {Tone.NEUTRAL: "bold", Tone.GOOD: "bold green", Tone.BAD: "bold red"}
_QUOTED = re.compile(r"""(?<!\w)(['"]).*?\1(?!\w)""")
# The most lines to print for up to this many cases. The report's path comes after them.
MAX_LINES, CASES = 58, 8
# In a narrower terminal than this, the text gets longer and loses nothing more.
NARROWEST = 80
# The findings, notes, rows of layers and tables to show. Each is tried until the text fits.
_LEVELS = (
    (3, 6, 5, 3),
    (3, 3, 4, 3),
    (2, 3, 4, 3),
    (2, 2, 3, 3),
    (2, 2, 3, 2),
    (2, 1, 3, 2),
    (1, 1, 3, 2),
    (1, 0, 3, 2),
    (1, 0, 1, 2),
)


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _wrapped(text: str, width: int, style: str = "", bullet: str = "") -> list[RenderableType]:
    """Wrap text, but never inside a word or between quotes, where a copied path would break."""
    held = _QUOTED.sub(lambda quoted: quoted[0].replace(" ", "\0"), printable(text))
    indents: dict[str, Any] = {"initial_indent": bullet, "subsequent_indent": " " * len(bullet)}
    lines = textwrap.wrap(held, width, **indents, break_long_words=False, break_on_hyphens=False)
    return [_unbroken(line.replace("\0", " "), style) for line in lines]


def _unbroken(text: str, style: str = "") -> Text:
    return Text(printable(text), style, no_wrap=True, overflow="ignore")


def _paragraph(texts: list[str], width: int, style: str = "") -> list[RenderableType]:
    lines = [line for text in texts for line in _wrapped(text, width, style)]
    return ["", *lines] if texts else []


def _list(heading: str, items: list[list[RenderableType]]) -> list[RenderableType]:
    return ["", Text(heading, "bold"), *(line for item in items for line in item)] if items else []


def _least_width(table: Table, position: int) -> int:
    """Return the narrowest width for a column. Text may wrap, but numbers never do."""
    heading, is_text = table.columns()[position]
    widest = max((cell_len(row[position]) for row in table.rows), default=0)
    words = (min(len(word), LONGEST_WORD) for word in heading.split())
    return max(min(widest, MIN_TEXT) if is_text else widest, *words, 1)


def _parts(table: Table, width: int) -> Iterator[list[int]]:
    """Split a table's columns into groups that fit the width. Each repeats the first column."""
    part = [0]
    for position in range(1, len(table.headings)):
        needed = sum(_least_width(table, column) + GAP for column in (*part, position))
        if needed > width and len(part) > 1:
            yield part
            part = [0]
        part.append(position)
    yield part


def _grid(table: Table, positions: list[int], width: int) -> Grid:
    """Build a rich table of these columns, with explicit widths so that rich crops nothing."""
    widths = {position: _least_width(table, position) for position in positions}
    spare = width - sum(widths.values()) - GAP * len(positions)
    cells = {p: max((cell_len(printable(row[p])) for row in table.rows), default=0) for p in widths}
    headings = {p: cell_len(table.columns()[p][0]) for p in widths}
    # A heading wraps between its words, so the cells get the spare room first.
    for wanted in (cells, headings):
        lacking = {p: max(wanted[p] - widths[p], 0) for p in widths}
        for left, position in enumerate(sorted(widths, key=lacking.__getitem__)):
            more = min(lacking[position], spare // (len(positions) - left))
            widths[position] += more
            spare -= more
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, header_style="dim", padding=(0, 0, 0, 1))
    for position, size in widths.items():
        heading, is_text = table.columns()[position]
        justify: Any = "left" if is_text else "right"
        grid.add_column(_text(heading), justify=justify, overflow="fold", width=max(size, 1))
    for row in table.rows:
        # rich would drop the trailing spaces that line a column up.
        texts = (row[position] for position in positions)
        grid.add_row(*(Text(c.replace(" ", "\xa0")) if c[-1:] == " " else _text(c) for c in texts))
    return grid


def draw_table(table: Table, width: int) -> list[RenderableType]:
    table = table.shortened()
    grids = [line for part in _parts(table, width) for line in ("", _grid(table, part, width))][1:]
    under = _wrapped(f"{table.note} {table.legend}".strip(), width, "dim", " ")
    return ["", _text(table.title, "bold"), *grids, *under]


def _finding(finding: Finding, width: int) -> list[RenderableType]:
    lines = _wrapped(prefixed(finding.where, finding.text), width, bullet=BULLET)
    lines += (line for text in finding.source for line in _wrapped(text, width, "cyan", "   "))
    return lines + [_unbroken(f"   {x}") for x in (TRY_FIX, finding.command) if finding.command]


def _step(step: Step, width: int) -> list[RenderableType]:
    """Draw a sentence and its code. No line of code is wrapped or indented, so it can be copied."""
    return [*_wrapped(step.text, width), *(_unbroken(x, "cyan") for x in step.code.splitlines())]


def draw(summary: Summary, width: int) -> Group:
    parts: list[RenderableType] = [_text(summary.title, "bold"), _text(summary.conditions, "dim")]
    parts += _paragraph([*summary.warnings, *summary.busy], width, "yellow")
    parts += _paragraph(summary.failures, width, _STYLES[Tone.BAD])
    parts += _paragraph([summary.opening] * bool(summary.opening), width, _STYLES[summary.tone])
    parts += (line for text in summary.evidence for line in _wrapped(text, width, bullet=BULLET))
    for offer in summary.offers:
        parts += ["", *_step(offer, width)]
    parts += _list("Findings", [_finding(finding, width) for finding in summary.findings])
    for table in [*summary.overview, *summary.details]:
        parts += draw_table(table, width)
    problems = [_wrapped(line, width, "red", BULLET) for line in summary.problems]
    parts += _list("Not measured", problems)
    for heading, texts in (("Notes", summary.notes), ("Method", summary.method)):
        parts += _list(heading, [_wrapped(text, width, bullet=BULLET) for text in texts])
    parts += _paragraph(summary.footer, width)
    return Group(*parts, *_list("Next", [_step(step, width) for step in summary.steps]))


def plain_text(summary: Summary, width: int = WIDTH) -> str:
    buffer = io.StringIO()
    console = Console(file=buffer, width=width, color_system=None, force_jupyter=False)
    console.print(draw(summary, width), crop=False)
    lines = [line.rstrip() for line in buffer.getvalue().replace("\xa0", " ").splitlines()]
    return "\n".join(lines)


def at_a_glance(summary: Summary, width: int) -> Summary:
    """Shorten a summary to what is shown without --verbose, which fits on about one screen."""
    rows = sum(len(table.rows) for table in summary.overview)
    room = MAX_LINES + max(rows - CASES, 0)
    for level in _LEVELS:
        short = _shortened(summary, *level)
        if len(plain_text(short, max(width, NARROWEST)).splitlines()) <= room:
            break
    return short


def _shortened(summary: Summary, findings: int, notes: int, rows: int, tables: int) -> Summary:
    def bare(table: Table) -> Table:
        return replace(table, legend="", rows=table.rows[: rows if table.most else None], most=None)

    # The last table names the layers, so the one before it is dropped first.
    glance = [*summary.glance[:-1][: tables - 1], *summary.glance[-1:]]
    left = {"finding": len(summary.findings) - findings, "note": len(summary.notes) - notes}
    more = [counted(count, f"more {noun}") for noun, count in left.items() if count > 0]
    more += ["the full tables"] * bool(summary.details)
    listed = " and ".join(filter(None, [", ".join(more[:-1]), *more[-1:]]))
    return replace(
        summary,
        # The next command stands at the end, where it can be copied.
        findings=[replace(finding, command="") for finding in summary.findings[:findings]],
        overview=[replace(table, legend="") for table in summary.overview],
        details=list(map(bare, glance)),
        notes=summary.notes[:notes],
        method=[],
        footer=[*summary.lines, *[f"--verbose adds {listed}."] * bool(more)],
    )
