"""Detects a case under load whose calls arrive faster than they are served."""

import statistics

from onnxprof.results.measurement import Measurement

# A slow moment also builds a queue, so a run only ends early once calls have waited this long, and
# as long as this many of them take to run.
BACKLOG_MS, BACKLOG_CALLS = 500.0, 10
# Whatever the calls' own time, a case has not kept up if it ends behind by this share of the run.
BEHIND = 0.1


def utilisation(measurement: Measurement) -> float:
    """Return the request rate times the mean call time, per worker. Above 1, the queue grows."""
    case = measurement.case
    runs_ms = [ms for interval in measurement.load_intervals for ms in interval.runs_ms]
    return (case.rate or 0) * statistics.fmean(runs_ms or [0]) / 1e3 / (case.workers or 1)


def is_overloaded(measurement: Measurement, ended: bool) -> bool:
    if not measurement.case.rate or not (intervals := measurement.load_intervals):
        return False
    calls = sum(len(interval.runs_ms) for interval in intervals)
    least_ms = max(BACKLOG_MS, BACKLOG_CALLS * statistics.fmean(intervals[-1].runs_ms))
    backlog = intervals[-1].waits_ms[-1] > least_ms
    # Between two calls a caller needs a little time too, which only the queue shows.
    span_ms = 1e3 * sum(interval.span_s for interval in intervals)
    behind = ended and backlog and intervals[-1].waits_ms[-1] > BEHIND * span_ms
    return behind or (calls > 1 and utilisation(measurement) >= 1 and (ended or backlog))
