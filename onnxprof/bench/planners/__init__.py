"""Chooses the planner for what the user asked."""

from onnxprof.bench.planners.base import Converter, Planner
from onnxprof.bench.planners.calls import CallPlanner
from onnxprof.bench.planners.feeder import Costs
from onnxprof.bench.planners.generation import GenerationPlanner
from onnxprof.results.recording import Source
from onnxprof.runtime.host import Host


def planner_for(
    source: Source,
    host: Host,
    convert: Converter,
    costs: Costs | None = None,
    survey_s: float | None = None,
) -> Planner:
    """`costs` and `survey_s` are as for `Feeder`."""
    if host.settings.generate:
        return GenerationPlanner(source, host, convert)
    return CallPlanner(source, host, convert, costs, survey_s)
