"""The cost of pauses between calls, under a low `--rate`.

Finds: `pauses` reports calls that take 15% longer after a pause than back to back. `idle_pool`
reports a thread pool that uses over 0.1 cores between calls. Both need callers that are busy for
under 30% of their time.
Why it is slow: In a pause the caches go cold and the threads sleep, or else spin and waste CPU.
Example: A server with four threads that gets five requests a second.
"""

import math
import statistics
from collections.abc import Iterator

from onnxprof.bench.load_statistics import runs_ms
from onnxprof.bench.number_format import number
from onnxprof.profiler.diagnostic import Finding, TimingDiagnostic
from onnxprof.profiler.tables import Tables
from onnxprof.results.overload import utilisation

# A rate is low while callers work for less than this share of their time.
LOW = 0.3
# A smaller slowdown, or fewer wasted cores, is not worth acting on.
PAUSE_FACTOR, IDLE_CORES = 1.15, 0.1


def _after_pause_ms(tables: Tables, index: int) -> float:
    """Return a case's latency if a low `--rate` left it mostly idle between calls, or else NaN."""
    measurement = tables.measurements[index]
    if not measurement.case.rate or not measurement.turns or utilisation(measurement) > LOW:
        return math.nan
    # Samples differ in cost, so only their means can be compared.
    mean_ms: float = tables.cases["running_ms"][index]
    return mean_ms if measurement.samples else statistics.median(runs_ms(measurement))


def _pauses(tables: Tables, index: int) -> Iterator[Finding]:
    usual_ms, alone_ms = _after_pause_ms(tables, index), tables.cases["back_to_back_ms"][index]
    if not usual_ms > PAUSE_FACTOR * alone_ms:
        return
    text = (
        f"A call that follows an idle pause runs for {number(usual_ms)} ms, against "
        f"{number(alone_ms)} ms when calls run back to back."
    )
    yield Finding(usual_ms - alone_ms, text)


def _idle_pool(tables: Tables, index: int) -> Iterator[Finding]:
    measurement, row = tables.measurements[index], tables.cases.iloc[index]
    usual_ms = _after_pause_ms(tables, index)
    if math.isnan(usual_ms) or (measurement.case.threads or 1) < 2:
        return
    cpu_ms = statistics.median(part.back_to_back_cpu_ms for part in measurement.load_intervals)
    working = row["served_per_s"] * cpu_ms * max(usual_ms / row["back_to_back_ms"], 1) / 1e3
    if not (idle := row["cpu_cores"] - working) > IDLE_CORES:
        return
    text = (
        f"The process uses {number(row['cpu_cores'], 2)} cores, and its calls need "
        f"{number(working, 2)}. The other {number(idle, 2)} are wasted between calls, while the "
        "thread pool spins. To measure the model without spinning, add --session-option "
        "session.intra_op.allow_spinning=0."
    )
    yield Finding(math.nan, text)


DIAGNOSTICS = [
    TimingDiagnostic("pauses", _pauses, needs_kernel_times=False),
    TimingDiagnostic("idle_pool", _idle_pool, needs_kernel_times=False),
]
