"""Layers that gain little from more threads.

Finds: In a sweep of `--threads`, the kernels that get under a quarter of the possible gain, if they
take at least 10% of a call at any higher thread count that the machine has cores for.
Why it is slow: The runtime runs some operators on one thread, and does not split small tensors.
Their share grows with every thread that is added.
Example: `onnxprof swin_t --threads 1 4`, in which Transpose and Slice stay as slow as they were.
"""

from collections.abc import Iterator

from onnxprof.bench.number_format import number
from onnxprof.profiler.diagnostic import WORTHWHILE, Finding, TimingDiagnostic
from onnxprof.profiler.kernel_rows import cost_text, count_text, operation_text, slowest_layers
from onnxprof.profiler.tables import Tables
from onnxprof.results.sweeps import series
from onnxprof.text import counted

# A kernel that gets under this share of the possible gain does not scale.
POOR_GAIN = 0.25


def _not_scaling(tables: Tables, index: int) -> Iterator[Finding]:
    case, kernels = tables.timed[index], tables.kernels_of[index]
    machine = tables.recording.machines.get(case.host)
    for group in (group for group in series(tables.timed, "threads") if index in group[1:]):
        fewest, threads = tables.timed[group[0]].threads or 1, case.threads or 1
        is_rough = any(tables.measurements[i].quickest for i in (group[0], index))
        if is_rough or (machine and threads > machine.cores):
            return
        rows = kernels[kernels["thread_speedup"] < 1 + POOR_GAIN * (threads / fewest - 1)]
        if rows["share"].sum() >= 2 * WORTHWHILE:
            before_ms = (rows["time_ms"] * rows["thread_speedup"]).sum()
            layers = slowest_layers(rows)
            text = (
                "Some layers slow down or gain little from threads, mostly in "
                f"{operation_text(rows, kernels)}: {count_text(rows, kernels)} {cost_text(rows)}, "
                f"against {number(before_ms)} ms with {counted(fewest, 'thread')}. Of these, "
                f"{layers[0]} takes longest."
            )
            yield Finding(rows["time_ms"].sum() - before_ms * fewest / threads, text, layers)


DIAGNOSTICS = [TimingDiagnostic("thread_scaling", _not_scaling)]
