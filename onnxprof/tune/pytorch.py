"""Times a search's winner in turns with the PyTorch module that its model came from."""

import copy
from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from onnxprof.bench.scheduler import Schedule
from onnxprof.errors import InputError
from onnxprof.inputs.sources.modules import module_file
from onnxprof.profiler.profile import measure_cases
from onnxprof.results.recording import Measurement, Recording
from onnxprof.results.tune import OUT_OF_TIME, AgainstPyTorch
from onnxprof.runtime.deadline import Deadline, OutOfTime
from onnxprof.runtime.plan import Plan

# What a search leaves for this. PyTorch takes most of it to start, and compiling takes longer.
SECONDS, COMPILING_SECONDS = 18.0, 75.0
# The share of what is left then that goes on the turns, and the most that they need.
TURNS_SHARE, TURNS_S = 0.75, 12.0


def time_against_pytorch(
    recording: Recording, best: Plan, providers: Sequence[str], deadline: Deadline
) -> None:
    """PyTorch gets the winner's inputs and batch, and the threads that the baseline had."""
    search, context = recording.search, best.host.context
    assert search and search.default is not None
    default = recording.measurements[search.default].case
    case = structs.replace(best.case, workers=None, rate=None)
    plain = structs.replace(default, batch=case.batch, workers=None, rate=None)
    fresh = best.knowing(Measurement(case, samples=best.measurement.samples))
    # That puts PyTorch on the winner's device.
    host = copy.copy(best.host)
    host.settings = structs.replace(host.settings, provider=(best.config.provider.name,))
    try:
        with deadline.enforced():
            module = module_file(recording.sources[0], recording.settings.weights, context)
            plans = [
                replace(fresh, host=host, runs=best.source, module=module).knowing(
                    structs.replace(fresh.measurement, case=structs.replace(plain, provider=name))
                )
                for name in providers
            ]
            seconds, settings = min(TURNS_SHARE * deadline.left_s, TURNS_S), recording.settings
            schedule = Schedule(seconds, settings.runs, settings.warmup, traced=False, strict=True)
            winner, *others = measure_cases([fresh, *plans], schedule, context)
    except (OutOfTime, InputError) as error:
        why = OUT_OF_TIME if isinstance(error, OutOfTime) else str(error).rstrip(".")
        recording.note(f"It was not timed against PyTorch: {why}.")
        return
    search.against_pytorch = []
    for name, each in zip(providers, others, strict=True):
        if each.turns and winner.turns and each.group == winner.group:
            timing = AgainstPyTorch(name, plain.threads, list(each.turns), list(winner.turns))
            search.against_pytorch.append(timing)
        else:
            why = each.reason or winner.reason or "both do not fit into memory"
            recording.note(f"It was not timed against {name}: {why.rstrip('.')}.")
