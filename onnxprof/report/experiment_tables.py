"""The table of what a case's experiments tried and measured."""

from onnxprof.bench.number_format import interval, number
from onnxprof.profiler.experiments import ratio_of, times_ms
from onnxprof.profiler.tables import Tables
from onnxprof.report.summary import Table
from onnxprof.text import some

MOST_ROWS = 8


def experiment_tables(tables: Tables) -> list[Table]:
    return [_table(tables, i) for i, each in enumerate(tables.measurements) if each.experiments]


def _table(tables: Tables, index: int) -> Table:
    measurement = tables.measurements[index]
    rows = sorted(measurement.experiments, key=lambda each: ratio_of(each).value)
    columns = {
        "<of": (some(each.extracted, 1) or "whole calls" for each in rows),
        "<change": (experiment.change for experiment in rows),
        "ms before": (number(times_ms(each)[0]) for each in rows),
        "ms after": (number(times_ms(each)[1]) for each in rows),
        "after / before": (interval(ratio_of(each)) for each in rows),
    }
    where = f" ({tables.labels[index]})" if len(tables.ids) > 1 else ""
    note = f"They took {measurement.experiments_s:g} s."
    legend = "Layers were extracted from the model. Both sides were interleaved in one process."
    return Table.of(f"Experiments{where}", columns, note, legend=legend, most=MOST_ROWS)
