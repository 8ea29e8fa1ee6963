"""What holds a GPU or another device back.

Finds: `fallback` reports layers that ran on the CPU instead. `host_copies` reports copying inputs
and outputs, if they take at least 5% of a call. `launch_bound` reports a device that is idle for
30% of a call.
Why it is slow: The device waits while the host computes, copies or launches kernels.
Example: A small model at batch 1 on CUDA, or one with an operator that the provider lacks.
"""

from collections.abc import Iterator

from onnxprof.bench.number_format import number
from onnxprof.bench.statistics import is_busy
from onnxprof.graph.op_types import COPIES
from onnxprof.profiler.diagnostic import WORTHWHILE, Finding, TimingDiagnostic
from onnxprof.profiler.kernel_rows import cost_text, lacks_int8_kernels, slowest_layers, types_text
from onnxprof.profiler.tables import Tables, remainder_parts
from onnxprof.runtime.devices.providers import CPU, provider_named
from onnxprof.text import counted

# A device that is idle for more than this share of a call is not what limits it.
LAUNCH_BOUND = 0.3


def _fallback(tables: Tables, index: int) -> Iterator[Finding]:
    kernels, case = tables.kernels_of[index], tables.timed[index]
    computing = kernels[[not k.shape_arithmetic for k in tables.measurements[index].kernels]]
    on_cpu = computing[computing["provider"] == CPU.name]
    if case.provider in (CPU.name, None) or on_cpu.empty or lacks_int8_kernels(case):
        return
    moves = kernels[kernels["op_type"].isin(COPIES)]
    text = (
        f"{counted(len(on_cpu), 'compute kernel')} fell back to the CPU, taking "
        f"{cost_text(on_cpu)}; copies between providers take {cost_text(moves)}. Replace the "
        f"layers that {case.provider} does not support ({types_text(on_cpu)})."
    )
    yield Finding(on_cpu["time_ms"].sum() + moves["time_ms"].sum(), text, slowest_layers(on_cpu))


def _host_copies(tables: Tables, index: int) -> Iterator[Finding]:
    row = tables.cases.iloc[index]
    extra_ms = row["latency_ms"] - row["without_copies_ms"]
    if not extra_ms >= WORTHWHILE * row["latency_ms"] or is_busy(tables.measurements[index]):
        return
    text = (
        f"Copying inputs and outputs takes {number(extra_ms)} ms of the "
        f"{number(row['latency_ms'])} ms that a call takes. Keep them on the device with I/O "
        "binding."
    )
    yield Finding(extra_ms, text)


def _launch_bound(tables: Tables, index: int) -> Iterator[Finding]:
    row, case = tables.cases.iloc[index], tables.timed[index]
    idle_ms = remainder_parts(tables, index).get("device idle", 0)
    if not idle_ms > LAUNCH_BOUND * row["without_copies_ms"]:
        return
    may_try_graphs = provider_named(case.provider).replay_option and not case.tweaks
    other = ", or onnxprof tune, which tries CUDA graphs" if may_try_graphs else ""
    text = (
        f"Kernel launches are the bottleneck: the device is idle for {number(idle_ms)} ms of a "
        f"call's {number(row['without_copies_ms'])} ms, waiting for the host. Try a larger "
        f"--batch{other}."
    )
    yield Finding(idle_ms, text)


DIAGNOSTICS = [
    TimingDiagnostic("fallback", _fallback),
    TimingDiagnostic("host_copies", _host_copies),
    TimingDiagnostic("launch_bound", _launch_bound),
]
