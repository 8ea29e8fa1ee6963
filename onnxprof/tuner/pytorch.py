"""Benchmarks a search's winner against the PyTorch module that its model was exported from."""

import copy
from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from onnxprof.bench.comparison import compare
from onnxprof.bench.samplers import in_workers
from onnxprof.bench.scheduler import Schedule
from onnxprof.errors import InputError
from onnxprof.inputs.sources.model_files import module_file
from onnxprof.results.measurement import Measurement
from onnxprof.results.recording import TuneRecording
from onnxprof.results.tune import OUT_OF_TIME, AgainstPyTorch
from onnxprof.runtime.deadline import Deadline, OutOfTime
from onnxprof.runtime.devices.providers import provider_named
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.workers.case_workers import CaseWorkers
from onnxprof.tuner.candidate_builder import with_case

# The seconds that a search leaves for this. PyTorch takes most of them to start or compile.
SECONDS, COMPILING_SECONDS = 18.0, 75.0
# The share of the remaining time for the benchmark itself, and the most seconds that it needs.
TIMING_SHARE, TIMING_S = 0.75, 12.0


def seconds_for(providers: Sequence[str]) -> float:
    return sum(COMPILING_SECONDS if provider_named(p).compiles else SECONDS for p in providers)


def time_against_pytorch(
    recording: TuneRecording, best: Plan, providers: Sequence[str], deadline: Deadline
) -> None:
    """Benchmark the tuned model `best` against PyTorch, and store the times in `recording`.

    PyTorch gets the same inputs as `best`, and the thread count of the untuned model.
    """
    context, default = best.host.context, recording.measurements[recording.result.default or 0].case
    case = structs.replace(best.case, workers=None, rate=None)
    plain = structs.replace(default, batch=case.batch, workers=None, rate=None)
    fresh = best.knowing(Measurement(case, samples=best.measurement.samples))
    # That puts PyTorch on the winner's device.
    host = copy.copy(best.host)
    host.settings = structs.replace(host.settings, provider=(best.config.provider.name,))
    try:
        with deadline.enforced():
            module = module_file(recording.sources[0], recording.settings, context)
            torch_plan = replace(fresh, host=host, runs=best.source, module=module)
            plans = [with_case(torch_plan, plain, provider=name) for name in providers]
            seconds, settings = min(TIMING_SHARE * deadline.left_s, TIMING_S), recording.settings
            schedule = Schedule(seconds, settings.runs, settings.warmup, traced=False, strict=True)
            cases = [CaseWorkers(plan, False, settings.warmup) for plan in (fresh, *plans)]
            pairs = [(cases[0], rival) for rival in cases[1:]]
            compare(in_workers(pairs, schedule, context), stops=[])
    except (OutOfTime, InputError) as error:
        why = OUT_OF_TIME if isinstance(error, OutOfTime) else str(error).rstrip(".")
        recording.note(f"It was not timed against PyTorch: {why}.")
        return
    winner, *others = (workers.measurement for workers in cases)
    timings = []
    for name, other in zip(providers, others, strict=True):
        if other.turns and winner.turns and other.group == winner.group:
            timings.append(AgainstPyTorch(name, plain.threads, [*other.turns], [*winner.turns]))
        else:
            why = other.reason or winner.reason or "both do not fit into memory"
            recording.note(f"It was not timed against {name}: {why.rstrip('.')}.")
    recording.conclude(against_pytorch=timings)
