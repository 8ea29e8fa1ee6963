"""Chooses the planner for what the user asked."""

from onnxprof.engine.planners.base import Planner
from onnxprof.engine.planners.calls import CallPlanner
from onnxprof.engine.planners.generation import GenerationPlanner
from onnxprof.inputs.feeding import Costs
from onnxprof.measure.host import Host
from onnxprof.results.recording import Source


def planner_for(
    source: Source, host: Host, costs: Costs | None = None, survey_s: float | None = None
) -> Planner:
    """`costs` and `survey_s` are as for `Feeder`."""
    if host.settings.generate:
        return GenerationPlanner(source, host)
    return CallPlanner(source, host, costs, survey_s)
