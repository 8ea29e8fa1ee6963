"""The chart of a case that ran many samples."""

import numpy as np

from onnxprof.bench.number_format import number
from onnxprof.profiler.samples import timed_samples
from onnxprof.profiler.tables import Tables
from onnxprof.report.charts.canvas import COLOURS, Chart, new_chart


def spread(tables: Tables, index: int) -> Chart:
    """Each sample is a step as wide as its share of the calls, so the area is the mean latency."""
    rows = timed_samples(tables, index).sort_values("latency_ms")
    chart, axes = new_chart("Latency by sample, the quickest first", "% of calls", "ms per call")
    edges = 100 * np.concatenate([[0], rows["share"].cumsum()])
    axes.stairs(rows["latency_ms"], edges, fill=True, color=COLOURS[0])
    for row, left, right in zip(rows.to_dict("records"), edges, edges[1:], strict=False):
        text = f"{row['sample']} ({row['shapes']}): {number(row['latency_ms'])} ms"
        chart.box((left, 0), (right, row["latency_ms"]), text, name=row["sample"])
    axes.set_xlim(0, 100)
    return chart
