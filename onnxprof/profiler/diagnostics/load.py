"""What a case under load shows: the cost of pauses, an idle pool, and a late load generator."""

import statistics
from collections.abc import Iterator

import numpy as np

from onnxprof.bench.load_statistics import runs_ms
from onnxprof.bench.number_format import number
from onnxprof.bench.statistics import P99_CALLS, all_calls
from onnxprof.profiler.diagnostics.old_findings import Finding, where
from onnxprof.profiler.tables import Tables
from onnxprof.results.overload import utilisation

# A rate is low while callers work for less than this share of their time.
LOW = 0.3
PAUSE_FACTOR = 1.15
IDLE_CORES = 0.1
# The generator is late if one start in a hundred is late by this long, and by this share of the
# p99.
LATE_MS, LATE_SHARE = 1.0, 0.1


def load_findings(tables: Tables, index: int) -> Iterator[Finding]:
    measurement, row = tables.measurements[index], tables.cases.iloc[index]
    if not measurement.case.rate or not measurement.turns or utilisation(measurement) > LOW:
        return
    # Samples differ in cost, so only their means can be compared.
    usual_ms = row["running_ms"] if measurement.samples else statistics.median(runs_ms(measurement))
    if usual_ms > PAUSE_FACTOR * (alone_ms := row["back_to_back_ms"]):
        text = (
            f"After a pause a call runs for {number(usual_ms)} ms, against {number(alone_ms)} ms "
            "back to back."
        )
        yield Finding("pauses", usual_ms - alone_ms, text, (), index, where(tables, index))
    call_cpu_ms = statistics.median(
        interval.back_to_back_cpu_ms for interval in measurement.load_intervals
    )
    working = row["served_per_s"] * call_cpu_ms * max(usual_ms / alone_ms, 1) / 1e3
    if (idle := row["cpu_cores"] - working) > IDLE_CORES and (measurement.case.threads or 1) > 1:
        text = (
            f"The process uses {number(row['cpu_cores'], 2)} cores, and its calls need "
            f"{number(working, 2)}. The other {number(idle, 2)} are burnt between calls, where the "
            "thread pool spins. To see what stopping that costs, add --session-option "
            "session.intra_op.allow_spinning=0."
        )
        yield Finding("idle_pool", np.nan, text, (), index, where(tables, index))


def load_caveats(tables: Tables, index: int) -> Iterator[str]:
    measurement = tables.measurements[index]
    if not measurement.load_intervals or not (calls := all_calls(measurement)):
        return
    if len(calls) < P99_CALLS:
        yield f"A p99 needs {P99_CALLS} calls, and fewer were made. Raise --budget."
    late_ms = np.percentile(
        [ms for each in measurement.load_intervals for ms in each.late_ms] or [0], 99
    )
    if late_ms > max(LATE_MS, LATE_SHARE * np.percentile(calls, 99)):
        yield (
            f"The load generator ran late: one call in a hundred started over {number(late_ms)} ms "
            "after it was due, though a caller was free. That counts as waiting."
        )
