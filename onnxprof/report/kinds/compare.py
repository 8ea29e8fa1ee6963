"""The summary of a comparison."""

from typing import Any

import pandas as pd

from onnxprof.analysis.comparison import changes_table, comparison_table
from onnxprof.analysis.statistics import Estimate
from onnxprof.analysis.tables import Tables
from onnxprof.analysis.wording import factor, interval, number, small
from onnxprof.report.summary import Summary, Table
from onnxprof.results.case import varying
from onnxprof.text import some

MOST_CHANGES = 6
MOST_PAIRS = 4
_VERDICTS = {
    "faster": "B is faster",
    "slower": "B is slower",
    "same": "A and B are the same, to within 2%",
    "inconclusive": "No difference is established",
}


def describe(summary: Summary, tables: Tables) -> None:
    summary.title = _title(tables)
    pairs: list[Any] = list(comparison_table(tables).itertuples())
    changes = changes_table(tables)
    rows = []
    for pair in pairs:
        ends = (None if pd.isna(end) else end for end in (pair.ratio_low, pair.ratio_high))
        estimate = None if pd.isna(pair.ratio) else Estimate(pair.ratio, *ends)
        times = [number(pair.a_ms), number(pair.b_ms), number(pair.ratio), interval(estimate)]
        rows.append([pair.pair, *times, small(pair.output_error), pair.verdict])
        own = changes[changes["pair"] == pair.pair]
        if estimate and len(rows) <= MOST_PAIRS:
            where = f"{pair.pair}: " if len(pairs) > 1 else ""
            text = f"{where}{_VERDICTS[pair.verdict]}: B takes {factor(estimate)} A's time."
            summary.headlines.append(text + _cause(own, pair.verdict))
            summary.details += [
                _changes(own, level, where) for level in dict.fromkeys(own["level"])
            ]
    headings = ["<case", "A ms", "B ms", "B / A", "95% interval", "outputs differ by", "<verdict"]
    summary.overview.append(Table("Latency", headings, rows).without_empty_columns())


def _title(tables: Tables) -> str:
    recording = tables.recording
    cases = [tables.measurements[index].case for index in recording.pairs[0]]
    shown = varying(cases) - {"variant"}
    settings = recording.settings
    keyed = settings.provider_option | settings.session_option | settings.env
    names = []
    for position, (side, case) in enumerate(zip("ab", cases, strict=True)):
        words = [word for name, word in case.words().items() if name in shown | {"model"}]
        words[0] = some(tables.measurements[pair[position]].case.model for pair in recording.pairs)
        words += [
            f"{k[2:]}={text}" for k, text in keyed.items() if k.lower().startswith(f"{side}:")
        ]
        words += [settings.python[position]] if len(settings.python) == 2 else []
        names.append(f"{side.upper()}: {', '.join(words)}")
    return " against ".join(names)


def _cause(changes: pd.DataFrame, verdict: str) -> str:
    if changes.empty or verdict not in ("faster", "slower"):
        return ""
    towards = changes.sort_values("change_ms", ascending=verdict == "faster")
    kind, layer = (towards[towards["level"] == level].iloc[0] for level in ("family", "layer"))
    became = ""
    if kind["a_op_types"] and kind["b_op_types"] and kind["a_op_types"][0] != kind["b_op_types"][0]:
        became = f", which runs as {kind['b_op_types'][0]} in B"
    return (
        f" The largest change is in {kind['name']}{became} ({_signed(kind['change_ms'])} ms); "
        f"among layers, {layer['name']} ({_signed(layer['change_ms'])} ms)."
    )


def _signed(value: float) -> str:
    return ("+" if value > 0 else "") + number(value)


def _changes(changes: pd.DataFrame, level: str, where: str) -> Table:
    rows = [
        [
            row["name"],
            *(number(row[f"{side}_ms"]) if row[f"{side}_op_types"] else "" for side in "ab"),
            _signed(row["change_ms"]),
            " → ".join(dict.fromkeys(some(row[f"{side}_op_types"], 2) or "none" for side in "ab")),
        ]
        for row in changes[changes["level"] == level][:MOST_CHANGES].to_dict("records")
    ]
    name = "operator family" if level == "family" else "layer"
    return Table(
        f"{where}Change by {name}", [f"<{name}", "A ms", "B ms", "change", "<kernels"], rows
    )
