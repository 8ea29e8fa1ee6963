"""Chooses the planner for what the user asked."""

from onnxprof.measure.host import Host
from onnxprof.prepare.feeding import Costs
from onnxprof.prepare.generating import GenerationPlanner
from onnxprof.prepare.planner import Planner
from onnxprof.prepare.planning import CallPlanner
from onnxprof.results.recording import Source


def planner_for(
    source: Source,
    host: Host,
    all_errors: bool = False,
    pass_s: float | None = None,
    costs: Costs | None = None,
) -> Planner:
    if host.settings.generate:
        return GenerationPlanner(source, host, all_errors)
    return CallPlanner(source, host, all_errors, pass_s, costs)
