"""Writes a result's tables as CSV text, and the whole result as JSON."""

import json
from typing import Any

import pandas as pd

from onnxprof.report.view import View

# A spreadsheet runs a cell that starts with one of these as a formula.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
# In JSON, `findings` is the list of sentences.
JSON_KEYS = {"findings": "causes"}


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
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


def json_text(view: View, folder: str | None) -> str:
    document: dict[str, Any] = {
        "kind": view.recording.kind,
        "folder": folder,
        "findings": view.summary.conclusions(),
        "notes": view.summary.warnings + view.summary.notes + view.summary.method,
    }
    for name, frame in view.frames.items():
        document[JSON_KEYS.get(name, name)] = records(frame(view.tables))
    if "best.json" in view.file_names:
        document["best"] = view.deliverable().data
    return json.dumps(document)
