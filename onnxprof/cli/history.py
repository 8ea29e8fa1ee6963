"""`onnxprof history FOLDER`"""

import json
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from onnxprof.cli.console import INCOMPLETE
from onnxprof.cli.options import INPUTS, OUTPUT, Names, many, one


def history(
    folder: Annotated[Path, Parameter(help="A folder that holds saved results, at any depth.")],
    /,
    *,
    ignore_host: Annotated[
        bool, one(INPUTS, "Take hosts with the same processor, cores and GPUs for one machine.")
    ] = False,
    out: Annotated[
        Path | None, one(OUTPUT, "The folder to write to. Default: a new one under reports/.")
    ] = None,
    format: Annotated[str, one(OUTPUT, "table (default), json, markdown.")] = "table",
    export: Annotated[
        Names, many(OUTPUT, "benchmark also writes the JSON for github-action-benchmark.")
    ] = None,
    open: Annotated[bool, one(OUTPUT, "Open the report in a browser.")] = False,
) -> int:
    """Plot saved results over time, and mark the steps in them."""
    from onnxprof.cli.output import show
    from onnxprof.report import data, markdown
    from onnxprof.report.history import EXPORTS, History
    from onnxprof.results.settings import pick

    (form,) = pick("--format", format, ("table", "json", "markdown"))
    exports = pick("--export", export or (), EXPORTS)
    result = History(folder, ignore_host)
    report, summary = result._write(out, exports), result._summary
    text = markdown.markdown(summary) if form == "markdown" else None
    if form == "json":
        document = {"kind": "history", "folder": str(report.parent), "findings": result.findings}
        text = json.dumps(document | {"notes": summary.notes, "cases": data.records(result.cases)})
    show(summary, text, report, {name: EXPORTS[name] for name in exports}, open)
    return INCOMPLETE if summary.problems else 0
