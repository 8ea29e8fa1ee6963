"""Measures whether a provider waits for the device after each node, and what waiting costs.

Every time here is the minimum of many calls, as interference from other programs only adds time.
"""

import math
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from onnxprof.graph.builder import layered_model
from onnxprof.runtime.session_config import SessionConfig
from onnxprof.runtime.timers import overhead
from onnxprof.runtime.timers.overhead import ModelFiles
from onnxprof.runtime.timers.trace import WAITING_COVERAGE
from onnxprof.runtime.timers.trace_reader import read_trace
from onnxprof.runtime.workers.calls import CallingWorker
from onnxprof.runtime.workers.process import Interpreter, WorkerError

# Fewer calls are made where they would take longer than this, as on a simulated device.
CALLS, CALLS_MS = 30, 1500
# Enough work that, on any card, launching it takes a small part of the time.
LAYERS, BATCH = 8, 64


@dataclass(frozen=True)
class Blocking:
    waits: bool
    launch_us: float = 0.0


def check_blocking(interpreter: Interpreter, config: SessionConfig, scratch: Path) -> Blocking:
    """Run test models to see whether the provider can wait for its device after each node.

    The result also has the µs that this waiting adds to a node.
    """
    provider, folder = config.provider, Path(tempfile.mkdtemp(dir=scratch))
    bound = bool(provider.device_memory)
    work = overhead.save_model(
        folder, *layered_model({"": LAYERS}, BATCH if provider.nvidia else 1)
    )

    def least_ms(worker: CallingWorker, files: ModelFiles, trace: str | None = None) -> float:
        worker.ask("load", config=replace(config, model=files.model).message(), trace=trace)
        worker.ask("feed", inputs=[str(files.inputs)])
        if bound:
            worker.ask("bind")
        worker.warm_up(1, bound=bound)
        return min(worker.run(min(CALLS, math.ceil(CALLS_MS / worker.call_ms)), bound=bound).ms)

    try:
        with CallingWorker(interpreter, provider.blocking_env) as worker:
            least_ms(worker, work, str(folder / "trace"))
            trace = read_trace(Path(worker.ask("end_profiling")[0]))
            quickest = int(np.argmin(trace.run_us))
            waits = bool(trace.busy_us[quickest] >= WAITING_COVERAGE * trace.run_us[quickest])
            # A compiled partition launches an unknown number of kernels.
            if not waits or not provider.blocking_env or provider.compiles:
                return Blocking(waits)
            waiting_ms = least_ms(worker, overhead.write_overhead_model(scratch))
        with CallingWorker(interpreter) as worker:
            queued_ms = least_ms(worker, overhead.write_overhead_model(scratch))
    except WorkerError:
        return Blocking(False)
    return Blocking(True, max(waiting_ms - queued_ms, 0) * 1e3 / (2 * overhead.CHAIN_NODES))
