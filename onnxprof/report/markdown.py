"""Draws a summary as Markdown, for a pull-request comment."""

import re

from onnxprof.report.summary import Step, Summary, Table
from onnxprof.text import printable


def _escaped(text: str) -> str:
    """Escape Markdown with HTML entities, since a backslash does not stop a mention or an emoji."""
    special = r"[\\`*\[\]<>|#&~$@]|(?<![a-zA-Z0-9])_|_(?![a-zA-Z0-9])|:(?=\S)"
    return re.sub(special, lambda match: f"&#{ord(match[0])};", printable(text.strip()))


def _table(table: Table) -> str:
    table = table.shortened()
    columns = table.columns()
    rows = [
        [_escaped(name) for name, _ in columns],
        [":--" if text else "--:" for _, text in columns],
    ]
    rows += [list(map(_escaped, row)) for row in table.rows]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return f"**{_escaped(table.title)}**\n\n{grid}\n\n{_escaped(table.note)}".strip()


def _step(step: Step) -> str:
    code = "\n".join(f"    {line}" for line in step.code.splitlines())
    return f"{_escaped(step.text)}\n\n{code}".rstrip()


def markdown(summary: Summary) -> str:
    blocks = [
        f"### {_escaped(summary.title)}",
        *map(_escaped, [*summary.warnings, *summary.busy, *summary.failures]),
        *map(_escaped, [summary.opening, *summary.evidence]),
        "\n".join(f"- {_escaped(text)}" for text in summary.finding_texts()),
        *map(_table, [*summary.overview, *summary.details]),
        "\n".join(f"- {_escaped(text)}" for text in [*summary.problems, *summary.notes]),
        *map(_step, summary.steps),
        _escaped(summary.conditions),
    ]
    return "\n\n".join(filter(None, blocks))
