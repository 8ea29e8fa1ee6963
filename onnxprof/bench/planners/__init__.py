"""Planners turn a model and the user's options into plans: benchmark cases, ready to run."""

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
    """Return the planner for text generation if --generate is set, or else for single calls."""
    if host.settings.generate:
        return GenerationPlanner(source, host, convert)
    return CallPlanner(source, host, convert, costs, survey_s)
