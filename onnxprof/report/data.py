"""A result as CSV files and as JSON."""

import json
from typing import Any

import pandas as pd

from onnxprof.analysis.comparison import changes_table, comparison_table
from onnxprof.analysis.scaling import scaling_table
from onnxprof.analysis.tables import Tables
from onnxprof.opbench.table import operator_table
from onnxprof.report.summary import Summary

# A spreadsheet runs a cell that starts with one of these as a formula.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def frames(tables: Tables) -> dict[str, pd.DataFrame]:
    """Every table of the result, by its file's name without `.csv`."""
    found = {
        name: getattr(tables, name)
        for name in ("cases", "kernels", "op_types", "modules", "patterns")
    }
    kind = tables.recording.kind
    if kind == "profile":
        found["scaling"] = scaling_table(tables)
    elif kind == "compare":
        found |= {"comparison": comparison_table(tables), "changes": changes_table(tables)}
    elif kind == "ops":
        found["ops"] = operator_table(tables)
    return found


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_STARTS) else value


def csv_text(frame: pd.DataFrame) -> str:
    text = [name for name in frame if not pd.api.types.is_numeric_dtype(frame[name])]
    cells = frame.assign(**{str(name): frame[name].map(_cell) for name in text})
    # With \r\n as the terminator, a name that holds either character is quoted.
    return cells.to_csv(index=False, float_format="%.9g", lineterminator="\r\n")


def records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = json.loads(frame.to_json(orient="records", double_precision=12))
    return rows


def best_row(tables: Tables, summary: Summary) -> dict[str, Any] | None:
    search = tables.recording.search
    if search is None or search.best is None:
        return None
    return records(tables.cases)[search.best] | {"python": summary.code}


def json_text(tables: Tables, summary: Summary, folder: str | None) -> str:
    document = {
        "kind": tables.recording.kind,
        "folder": folder,
        "findings": summary.headlines + summary.finding_texts(),
        "notes": summary.notes,
        **{name: records(frame) for name, frame in frames(tables).items()},
        **({"best": best_row(tables, summary)} if tables.recording.search else {}),
    }
    return json.dumps(document)
