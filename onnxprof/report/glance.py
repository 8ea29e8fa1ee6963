"""Shortens a summary to what the terminal shows without --verbose."""

from dataclasses import replace

from onnxprof.report.summary import Summary, Table
from onnxprof.report.terminal import plain_text
from onnxprof.text import counted

# The most lines to print for up to this many cases. The report's path comes after them.
MOST_LINES, CASES = 58, 8
# In a narrower terminal than this, the text gets longer and loses nothing more.
NARROWEST = 80
# The findings, notes and rows of layers to show. Each is tried until the text fits.
_LEVELS = ((3, 6, 5), (3, 3, 5), (2, 3, 5), (2, 2, 4), (2, 1, 3), (1, 1, 3), (1, 0, 3), (1, 0, 1))


def at_a_glance(summary: Summary, width: int) -> Summary:
    """Shorten a summary until it fits on about one screen."""
    rows = sum(len(table.rows) for table in summary.overview)
    room = MOST_LINES + max(rows - CASES, 0)
    for level in _LEVELS:
        short = _shortened(summary, *level)
        if len(plain_text(short, max(width, NARROWEST)).splitlines()) <= room:
            break
    return short


def _shortened(summary: Summary, findings: int, notes: int, rows: int) -> Summary:
    def bare(table: Table) -> Table:
        return replace(table, legend="", rows=table.rows[: rows if table.most else None], most=None)

    left = {"finding": len(summary.findings) - findings, "note": len(summary.notes) - notes}
    more = [counted(count, f"more {noun}") for noun, count in left.items() if count > 0]
    more += ["the full tables"] * bool(summary.details)
    listed = " and ".join(filter(None, [", ".join(more[:-1]), *more[-1:]]))
    return replace(
        summary,
        # The next command stands at the end, where it can be copied.
        findings=[replace(finding, command="") for finding in summary.findings[:findings]],
        overview=[replace(table, legend="") for table in summary.overview],
        details=list(map(bare, summary.glance)),
        notes=summary.notes[:notes],
        footer=[*summary.lines, *[f"--verbose adds {listed}."] * bool(more)],
    )
