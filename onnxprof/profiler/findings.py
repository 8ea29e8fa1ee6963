"""Runs every diagnostic on a result, and ranks what they find."""

import importlib
import math
import pkgutil
from collections.abc import Iterator
from dataclasses import replace

import pandas as pd
from msgspec import structs

from onnxprof.errors import own_fault
from onnxprof.profiler import diagnostics
from onnxprof.profiler.diagnostic import (
    CaseDiagnostic,
    Diagnostic,
    ExperimentDiagnostic,
    Finding,
    GraphDiagnostic,
    ResultDiagnostic,
    Role,
)
from onnxprof.profiler.experiments import measured_text, winners
from onnxprof.profiler.model_context import ModelContext
from onnxprof.profiler.tables import Tables, table
from onnxprof.profiler.tune_command import tune_command
from onnxprof.results import columns
from onnxprof.results.measurement import Cause, Experiment, Measurement
from onnxprof.results.program import Program
from onnxprof.results.recording import RunRecording
from onnxprof.runtime.devices.providers import is_pytorch
from onnxprof.runtime.plan import Plan

# Findings that only describe fill the list up to this many.
MOST_FINDINGS = 5
_Found = tuple[Diagnostic, Finding]


def load_diagnostics() -> dict[str, Diagnostic]:
    """Import every file in `diagnostics/`, and return their diagnostics by key."""
    by_key: dict[str, Diagnostic] = {}
    for module in pkgutil.iter_modules(diagnostics.__path__, f"{diagnostics.__name__}."):
        for diagnostic in importlib.import_module(module.name).DIAGNOSTICS:
            if by_key.setdefault(diagnostic.key, diagnostic) is not diagnostic:
                raise ValueError(f"{module.name} reuses the key {diagnostic.key}.")
    return by_key


DIAGNOSTICS = load_diagnostics()


def with_causes(plan: Plan) -> Measurement:
    """Run the graph diagnostics on a plan's model, and return `plan.measurement` with `causes` set.

    If a diagnostic raises an exception, the measurement gets a note that says so.
    """
    context = ModelContext(plan.source, plan.measurement, plan.host.machine)
    causes, notes = [], list(plan.measurement.notes)
    for key, diagnostic in DIAGNOSTICS.items():
        if not isinstance(diagnostic, GraphDiagnostic) or diagnostic.observe:
            continue
        try:
            if match := diagnostic.find(context):
                causes.append(Cause(key, [node.name for node in match.nodes], match.detail))
        except Exception as error:
            notes.append(
                f"The check for {key} failed, so that cause of slowness may be missing from "
                f"the findings: {own_fault(error)}."
            )
    return structs.replace(plan.measurement, causes=causes, notes=list(dict.fromkeys(notes)))


def diagnose(tables: Tables) -> list[Finding]:
    """Run all the diagnostics on a result, and return the findings, largest affected time first."""
    program = tables.recording.program if isinstance(tables.recording, RunRecording) else None
    found = [
        (diagnostic, finding)
        for diagnostic in DIAGNOSTICS.values()
        if isinstance(diagnostic, ResultDiagnostic) and diagnostic.of_program == bool(program)
        for finding in diagnostic.explain(tables)
    ]
    if program:
        ranked = _ranked([*found, *_of_replays(tables, program)], tables)
    else:
        of_cases = (pair for index in tables.measured for pair in _of_case(tables, index))
        ranked = _ranked([*of_cases, *found], tables)
    return [replace(finding, cause=diagnostic.key) for diagnostic, finding in ranked]


def _faster_rewrite(experiment: Experiment) -> Diagnostic:
    """Make a "there is a faster way" diagnostic for an experiment that timed a graph rewrite."""
    lossy = experiment.effect == "lossy"
    advice = "That rounds its outputs." if lossy else "That rewrite gives the same outputs."
    message = "There is a faster way to write {detail}, in {layers}"
    return ExperimentDiagnostic(experiment.key, message, advice, fix=experiment.key, lossy=lossy)


def _of_case(tables: Tables, index: int) -> Iterator[_Found]:
    """Yield (diagnostic, finding) for case `index`, with a `tune` command where a fix exists."""
    measurement, case = tables.measurements[index], tables.measured[index]
    if is_pytorch(case.provider):
        return
    rewrites = {e.key: _faster_rewrite(e) for e in measurement.experiments if e.effect}
    found = [
        (diagnostic, finding)
        for diagnostic in (rewrites | DIAGNOSTICS).values()
        if isinstance(diagnostic, CaseDiagnostic)
        for finding in diagnostic.findings(tables, index)
    ]
    keys = {diagnostic.key for diagnostic, _ in found}
    found = [pair for pair in found if pair[0].hidden_by not in keys]
    # What a cause with a pass of its own explains is not described again.
    explained = {name for d, finding in found if d.fix == d.key for name in finding.layers}
    # A pass that has a diagnostic only applies where that has matched.
    inapplicable = DIAGNOSTICS.keys() - keys - {cause.key for cause in measurement.causes}
    # A decoder's step is ranked by what it costs the whole generation.
    steps = (case.generate or 2) - 1 if case.phase == "decode" else 1
    for diagnostic, finding in found:
        if diagnostic.role is Role.DESCRIPTION and explained.intersection(finding.layers[:1]):
            continue
        if diagnostic.fix and diagnostic.fix not in inapplicable:
            finding = replace(finding, command=tune_command(tables, index, diagnostic.lossy))
        finding = replace(finding, affected_ms=finding.affected_ms * steps)
        yield diagnostic, replace(finding, case=index, where=tables.where(index))


def _of_replays(tables: Tables, program: Program) -> Iterator[_Found]:
    """Yield the findings on each model that a recorded program used, from profiling it again.

    Each finding's time is multiplied by the number of calls or loads that the program made.
    """
    for session in program.sessions:
        if session.replay not in tables.measured:
            continue
        for diagnostic, finding in _of_case(tables, session.replay):
            per_load = diagnostic.calls_per_load if isinstance(diagnostic, GraphDiagnostic) else 0
            count = session.loads * per_load if per_load else session.calls
            affected_ms = finding.affected_ms * count / program.overlap
            yield diagnostic, replace(finding, affected_ms=affected_ms, where=session.model)


def _ranked(found: list[_Found], tables: Tables) -> list[_Found]:
    """Sort findings by affected time, keeping only a diagnostic's largest finding on each model."""

    def model(finding: Finding) -> str:
        if finding.case is None:
            return finding.where or finding.text
        return tables.measurements[finding.case].case.model

    def rank(pair: _Found) -> tuple[float, int]:
        time_ms = pair[1].affected_ms
        return math.inf if math.isnan(time_ms) else -time_ms, -(pair[1].case or 0)

    firsts: dict[tuple[str, str], _Found] = {}
    for diagnostic, finding in sorted(found, key=rank):
        firsts.setdefault((diagnostic.key, model(finding)), (diagnostic, finding))
    causes = [finding for diagnostic, finding in firsts.values() if diagnostic.role is Role.CAUSE]
    # The models whose first cause is still to come. No description may stand above that.
    waiting = {model(finding) for finding in causes if not math.isnan(finding.affected_ms)}
    kept, untimed = list[_Found](), list[_Found]()
    for diagnostic, finding in firsts.values():
        is_crowded_out = model(finding) in waiting or len(kept) >= MOST_FINDINGS
        if diagnostic.role is Role.CAUSE:
            waiting.discard(model(finding))
            (untimed if math.isnan(finding.affected_ms) else kept).append((diagnostic, finding))
        elif diagnostic.role is Role.OBSERVATION or not is_crowded_out:
            kept.append((diagnostic, finding))
    # A cause without a time hides nothing, and stands below all that was measured.
    timed = [pair for pair in kept if not math.isnan(pair[1].affected_ms)]
    return [*timed, *untimed, *kept[len(timed) :]]


def experiment_notes(tables: Tables) -> Iterator[str]:
    """Yield a note on each model that an experiment showed to be faster with more threads."""
    for measurement in tables.measurements:
        for win in winners(measurement.experiments):
            if win.key == "more_threads":
                yield f"{measurement.case.model} leaves cores idle. {measured_text(win)}"


def findings_table(tables: Tables) -> pd.DataFrame:
    rows = [
        {
            "case": None if finding.case is None else tables.ids[finding.case],
            "cause": finding.cause,
            "text": finding.text,
            "layers": list(finding.layers),
            "time_ms": finding.affected_ms,
            "command": finding.command or None,
        }
        for finding in diagnose(tables)
    ]
    return table(rows, columns.FINDINGS)
