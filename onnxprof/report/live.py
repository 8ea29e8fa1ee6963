"""What a command shows while it runs: the latencies so far, and a notice if the machine is busy."""

import os
from collections.abc import Callable

from msgspec.structs import replace

from onnxprof.bench.number_format import interval, number, percent
from onnxprof.bench.statistics import is_busy, latency
from onnxprof.bench.stopping import may_be_transient
from onnxprof.profiler.gpu import other_jobs_sentence
from onnxprof.report.summary import Table
from onnxprof.results.case import Case
from onnxprof.results.measurement import Measurement
from onnxprof.results.recording import Recording
from onnxprof.results.sweeps import labels
from onnxprof.runtime.devices.machine import usable_cores
from onnxprof.runtime.devices.neighbors import Neighbors, Usage
from onnxprof.runtime.workers.calls import IGNORE_LOAD

# More rows than this would scroll a terminal, which then cannot redraw them.
MAX_ROWS = 16
# A process that uses less of a core than this is not worth naming.
NOTABLE_CORES = 0.1
# One hiccup can disturb a first turn, so the calls only count as evidence from this many turns.
MIN_TURNS = 3


def live_table(recording: Recording) -> Table:
    """Tabulate the latest cases that have been timed. It has no rows before the first."""
    every = recording.measurements
    # A model that is still to be planned has only its name, which must not lengthen the labels.
    planned = next((m.case for m in every if m.case.provider), Case(""))
    cases = [m.case if m.case.provider else replace(planned, model=m.case.model) for m in every]
    named = zip(labels(cases), every, strict=True)
    timed = [(label, m, found) for label, m in named if (found := latency(m))][-MAX_ROWS:]
    columns = {
        "<configuration": (label for label, _, _ in timed),
        "ms": (number(estimate.value) for _, _, estimate in timed),
        "95% interval": (interval(estimate) or " " for _, _, estimate in timed),
        "calls": (f"{sum(len(turn.calls_ms) for turn in m.turns):,}" for _, m, _ in timed),
        "<status": ("busy" * is_busy(m) for _, m, _ in timed),
    }
    return Table.of("Latency so far", columns)


class BusyWatch:
    """Gives one notice, as early as it can, if other programs compete for the processor."""

    def __init__(self, notice: Callable[[str], None]) -> None:
        self._notice, self._is_done = notice, bool(os.environ.get(IGNORE_LOAD))
        self._neighbors = None if self._is_done else Neighbors()

    def check(self, recording: Recording) -> None:
        """Look at the other processes at the start, and again if the calls are disturbed."""
        if self._is_done:
            return
        is_disturbed = _is_disturbed([m for m in recording.measurements if m.turns])
        if is_disturbed and not self._neighbors:
            self._neighbors = Neighbors()
        if not (usage := self._neighbors and self._neighbors.usage()):
            return
        threads = max(recording.settings.threads, default=usable_cores())
        spare_cores = max((os.cpu_count() or 1) - threads, 0)
        self._neighbors, self._is_done = None, is_disturbed or usage.cores > spare_cores + 0.5
        if self._is_done:
            self._notice(other_jobs_sentence(recording.measurements) or _busy_text(usage))


def _is_disturbed(timed: list[Measurement]) -> bool:
    """Tell whether the calls so far were disturbed by more than a passing hiccup."""
    turns = sum(len(measurement.turns) for measurement in timed)
    return turns >= MIN_TURNS and is_busy(*timed) and not may_be_transient(turns, *timed)


def _busy_text(usage: Usage) -> str:
    who = "No busy process can be seen from here, so it may be outside this container."
    if usage.busiest_cores >= NOTABLE_CORES:
        share = percent(usage.busiest_cores)
        who = f"The busiest other process is {usage.busiest}, at {share} of a core."
    return f"The machine is busy, so latencies may be too high. {who}"
