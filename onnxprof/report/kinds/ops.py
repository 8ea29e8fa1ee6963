"""The summary of an operator benchmark."""

from typing import Any

from onnxprof.analysis.roofline import BEATEN
from onnxprof.analysis.tables import Tables
from onnxprof.analysis.wording import number, percent
from onnxprof.opbench.table import accounted, operator_table
from onnxprof.report.summary import Summary, Table
from onnxprof.text import counted, some

ABOVE_CEILING = "Data that stays in cache can pass the ceiling, which is that of main memory."


def row_labels(operators: Any, without: str = "") -> list[str]:
    """Each row's name, with whatever else tells the rows apart."""
    forms = {
        "suite": "{}",
        "pass": "{}",
        "dtype": "{}",
        "provider": "{}",
        "batch": "batch {}",
        "threads": "{}t",
    }
    shown = [name for name in forms if name != without and operators[name].nunique() > 1]
    return [
        " ".join([row["name"], *(forms[name].format(row[name]) for name in shown)])
        + ("*" if row["oversubscribed"] and without != "threads" else "")
        for row in operators.to_dict("records")
    ]


def describe(summary: Summary, tables: Tables) -> None:
    operators = operator_table(tables)
    for each in accounted(tables):
        case = each["case"]
        where = f"{case.provider}, {counted(case.threads, 'thread')}, batch {case.batch}"
        summary.headlines.append(
            f"Timed alone, {counted(each['layers'], 'layer')}: {number(each['alone'])} ms. "
            f"In the model: {number(each['in_place'])} ms ({where})."
        )
    typed, threaded = (operators[name].nunique() > 1 for name in ("dtype", "threads"))
    rates, kernels = [], []
    for label, row in zip(row_labels(operators), operators.to_dict("records"), strict=True):
        if row["status"] == "ok":
            figures = (number(row[name]) for name in ("time_ms", "gflops_per_s", "gb_per_s"))
            rates.append(
                [
                    label,
                    str(len(row["layers"]) or ""),
                    *figures,
                    percent(row["ceiling_share"]),
                    number(row["speedup_vs_fp32"]) if typed else "",
                    number(row["thread_speedup"]) if threaded else "",
                    percent(row["thread_efficiency"]) if threaded else "",
                ]
            )
            computed = f" in {row['arithmetic']}" if isinstance(row["arithmetic"], str) else ""
            layout = row["layout"] if isinstance(row["layout"], str) else ""
            times = [number(row["layout_ms"]), number(row["latency_ms"])]
            kernels.append([label, some(row["kernels"]) + computed, layout, *times])
    if not rates:
        return
    headings = [
        "<operator",
        "layers",
        "ms",
        "GFLOP/s",
        "GB/s",
        "ceiling",
        "vs fp32",
        "speed-up",
        "efficiency",
    ]
    notes = {
        "* has more threads than there are cores.": operators["oversubscribed"].any(),
        ABOVE_CEILING: (operators["ceiling_share"] > BEATEN).any(),
    }
    note = " ".join(text for text, applies in notes.items() if applies)
    summary.overview.append(
        Table("The operator alone", headings, rates, note).without_empty_columns()
    )
    headings = ["<operator", "<kernels", "<layout", "layout ms", "whole call ms"]
    summary.details.append(Table("What ran", headings, kernels).without_empty_columns())
