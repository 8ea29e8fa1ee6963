"""Compares PyTorch with ONNX Runtime: which is faster, and in which modules."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from onnxprof.bench.number_format import factor_text, number, small
from onnxprof.bench.statistics import latency, ratio
from onnxprof.inputs.sources.exports import EXPORT_TOLERANCE
from onnxprof.profiler.comparison import changes_between, real_changes
from onnxprof.profiler.tables import Tables
from onnxprof.report.charts.canvas import Chart, new_chart
from onnxprof.report.charts.styles import GREY, PLAIN
from onnxprof.report.speeds import speed_sentence
from onnxprof.report.summary import Table, labels_without, prefixed
from onnxprof.results.case import Case
from onnxprof.results.measurement import Measurement
from onnxprof.results.recording import TuneRecording, compared_pairs
from onnxprof.results.sweeps import runtime_name, series
from onnxprof.runtime.devices.providers import is_pytorch
from onnxprof.text import counted

MAX_ROWS, MAX_BARS = 8, 6


@dataclass(frozen=True)
class PyTorchPair:
    """Two cases with the same settings, one run in ONNX Runtime and one in PyTorch."""

    tables: Tables
    runtime: int
    pytorch: int
    # The settings that tell this pair from other pairs.
    where: str

    @property
    def names(self) -> list[str]:
        return [runtime_name(self.tables.measured[i]) for i in (self.runtime, self.pytorch)]

    @cached_property
    def modules(self) -> pd.DataFrame:
        """The time of each module on both sides, the largest difference first. It may be empty."""
        changes = changes_between(self.tables, self.runtime, self.pytorch)
        return changes[changes["level"] == "layer"]

    def sentence(self) -> str:
        pair = (self.pytorch, self.runtime)
        if not (estimate := ratio(*(self.tables.measurements[index] for index in pair))):
            return ""
        runtime, pytorch = self.names
        return prefixed(self.where, speed_sentence(self.tables, (pytorch, runtime), pair, estimate))

    def largest_gains(self) -> Iterator[str]:
        """Yield a sentence for each side, on the module in which it is furthest ahead."""
        real = real_changes(self.modules)
        for name, sign in zip(self.names, (1, -1), strict=True):
            for row in real[sign * real["change_ms"] > 0][:1].to_dict("records"):
                saved = f"{row['name']}, by {number(abs(row['change_ms']))} ms"
                text = f"The single module in which {name} gains most is {saved}."
                yield prefixed(self.where, text)

    def table(self) -> Table:
        rows, (runtime, pytorch) = self.modules, self.names
        ahead = (
            (runtime if change > 0 else pytorch) if abs(change) > noise else "within noise"
            for change, noise in zip(rows["change_ms"], rows["noise_ms"], strict=True)
        )
        columns = {
            "<module": rows["name"],
            f"{runtime} ms": map(number, rows["a_ms"]),
            f"{pytorch} ms": map(number, rows["b_ms"]),
            "difference": map(number, rows["change_ms"].abs()),
            "<faster": ahead,
        }
        legend = "Modules that the runtime fuses are added up under the slowest one's name."
        title = f"Time per module, {runtime} and {pytorch}" + f" ({self.where})" * bool(self.where)
        members = list(rows["members"])
        return Table.of(
            title, columns, legend=legend, per_case=True, most=MAX_ROWS, members=members
        )

    def chart(self) -> Chart:
        rows = self.modules[:MAX_BARS]
        title = "Modules that differ most" + f": {self.where}" * bool(self.where)
        chart, axes = new_chart(title, "ms per call", legend=self.names, rows=list(rows["name"]))
        bars = []
        for side, (name, times) in enumerate(zip(self.names, ("a_ms", "b_ms"), strict=True)):
            places = [place + 0.4 * side - 0.2 for place in range(len(rows))]
            bars.append(axes.barh(places, rows[times], height=0.38, color=(PLAIN, GREY)[side]))
            for place, module, ms in zip(places, rows["name"], rows[times], strict=True):
                chart.mark_bar(ms, place, f"{module} on {name}: {number(ms)} ms", 0.38, name=module)
        chart.add_legend(bars)
        return chart


def pytorch_pairs(tables: Tables) -> Iterator[PyTorchPair]:
    cases = tables.measured
    words = labels_without(cases, "provider")
    for group in series(cases, "provider"):
        for pytorch in (index for index in group if is_pytorch(cases[index].provider)):
            for runtime in (index for index in group if not is_pytorch(cases[index].provider)):
                yield PyTorchPair(tables, runtime, pytorch, words[pytorch])


def gains_over_pytorch(search: TuneRecording) -> Iterator[str]:
    for timing in search.result.against_pytorch:
        best = Measurement(Case(""), turns=timing.best_turns)
        other = Measurement(Case(""), turns=timing.turns)
        if (gain := ratio(best, other)) and (own := latency(best)) and (theirs := latency(other)):
            yield (
                f"It is {factor_text(gain)} as fast as PyTorch ({timing.provider}) with "
                f"{counted(timing.threads or 1, 'thread')}. In that benchmark, a call took "
                f"{number(own.value)} ms, against PyTorch's {number(theirs.value)} ms."
            )


def export_warning(tables: Tables) -> list[str]:
    """Return a warning if PyTorch's outputs differ from those of the exported ONNX model."""
    pairs = compared_pairs(tables.recording) or [(index, index) for index in tables.measured]
    errors = [
        tables.measurements[b].output_error or 0
        for a, b in pairs
        if any(is_pytorch(tables.measurements[i].case.provider) for i in (a, b))
        if tables.measurements[a].case.model == tables.measurements[b].case.model
    ]
    if max(errors, default=0) <= EXPORT_TOLERANCE:
        return []
    return [
        f"WARNING: PyTorch's outputs differ from the ONNX model's by {small(max(errors))} on these "
        "inputs, so the export does not compute the same. Check it before you compare their speed."
    ]
