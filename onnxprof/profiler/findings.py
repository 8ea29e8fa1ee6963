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
from onnxprof.profiler.kernel_rows import source_text
from onnxprof.profiler.model_context import ModelContext
from onnxprof.profiler.tables import Tables, table
from onnxprof.profiler.tune_command import (
    FREE_SETTINGS,
    are_models_minor,
    quickest_along,
    tune_command,
)
from onnxprof.results import columns
from onnxprof.results.measurement import Cause, Experiment, Measurement
from onnxprof.results.program import Program
from onnxprof.results.recording import RunRecording
from onnxprof.runtime.devices.providers import is_pytorch
from onnxprof.runtime.plan import Plan

# Findings that only describe fill the list up to this many.
MAX_FINDINGS = 5
# A description ranks above a cause only if it affects this many times as much time.
OUTWEIGHS = 2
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
    found: list[_Found] = [
        (diagnostic, finding)
        for diagnostic in DIAGNOSTICS.values()
        if isinstance(diagnostic, ResultDiagnostic) and diagnostic.of_program == bool(program)
        for finding in diagnostic.explain(tables)
    ]
    if program:
        found += _of_replays(tables, program)
    else:
        found = [pair for index in tables.measured for pair in _of_case(tables, index)] + found
    return [
        replace(finding, cause=diagnostic.key, text=tables.with_short_names(finding.text))
        for diagnostic, finding in _ranked(found, tables)
    ]


def _faster_rewrite(experiment: Experiment) -> Diagnostic:
    """Make a "there is a faster way" diagnostic for an experiment that timed a graph rewrite."""
    lossy = experiment.effect == "lossy"
    advice = (
        "That changes the outputs by rounding." if lossy else "That rewrite gives the same outputs."
    )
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
    causes = [pair for pair in found if pair[0].fix == pair[0].key]
    # A pass that has a diagnostic only applies where that has matched.
    inapplicable = DIAGNOSTICS.keys() - keys - {cause.key for cause in measurement.causes}
    # A decoder's step is ranked by what it costs the whole generation.
    steps = (case.generate or 2) - 1 if case.phase == "decode" else 1
    for diagnostic, finding in found:
        if diagnostic.role.only_describes and any(_explains(*x, finding) for x in causes):
            continue
        if diagnostic.fix and diagnostic.fix not in inapplicable:
            finding = replace(finding, command=tune_command(tables, index, diagnostic.lossy))
        source = source_text(tables, index, finding.layers) if index in tables.timed else []
        where = tables.where(index)
        yield diagnostic, replace(finding.times(steps), source=source, case=index, where=where)


def _explains(diagnostic: Diagnostic, cause: Finding, description: Finding) -> bool:
    """Return whether a cause covers a description's main layer, and was measured on it or is large.

    A pattern in the graph may account for only a little of its layers' time.
    """
    is_covered = any(layer in cause.layers for layer in description.layers[:1])
    is_small = OUTWEIGHS * cause.affected_ms < description.affected_ms
    return is_covered and (isinstance(diagnostic, ExperimentDiagnostic) or not is_small)


def _of_replays(tables: Tables, program: Program) -> Iterator[_Found]:
    """Yield the findings on each model that a recorded program used, from profiling it again.

    Each finding's time is multiplied by the number of calls or loads that the program made.
    """
    are_minor = are_models_minor(program)
    for session in program.sessions:
        if session.replay not in tables.measured:
            continue
        for diagnostic, finding in _of_case(tables, session.replay):
            if diagnostic.role.only_describes and are_minor:
                continue
            per_load = diagnostic.calls_per_load if isinstance(diagnostic, GraphDiagnostic) else 0
            count = session.loads * per_load if per_load else session.calls
            yield diagnostic, replace(finding.times(count / program.overlap), where=session.model)


def _model_of(finding: Finding, tables: Tables) -> str:
    if finding.case is None:
        return finding.where or finding.text
    return tables.measurements[finding.case].case.model


def _largest_first(found: list[_Found]) -> list[_Found]:
    return sorted(found, key=lambda pair: (-_time_ms(pair[1]), -(pair[1].case or 0)))


def _time_ms(finding: Finding) -> float:
    return -math.inf if math.isnan(finding.affected_ms) else finding.affected_ms


def _by_loss(found: list[_Found]) -> Iterator[_Found]:
    """Rank work near the peak by what it loses, unless it dwarfs the rest and no cause is known."""
    others_ms = max((_time_ms(x) for _, x in found if x.lost_ms is None), default=0)
    if any(diagnostic.role is Role.CAUSE and x.affected_ms > 0 for diagnostic, x in found):
        others_ms = math.inf
    for diagnostic, finding in found:
        if finding.lost_ms is not None and finding.affected_ms < OUTWEIGHS * others_ms:
            yield diagnostic, replace(finding, affected_ms=finding.lost_ms)
        else:
            yield diagnostic, finding


def _of_one_case_each(found: list[_Found], tables: Tables) -> list[_Found]:
    """Keep, for each diagnostic and model, the findings of the first case that has any.

    The smallest batch or rate comes first, because a result opens with that one. A case that
    another thread count or optimization level beats comes last.
    """
    cases = {finding.case for _, finding in found if finding.case is not None}
    suboptimal = {i for i in cases if quickest_along(tables, i, *FREE_SETTINGS) != i}

    def order(pair: _Found) -> tuple[bool, int, float]:
        diagnostic, index = pair[0], pair[1].case
        # A program's batch sizes are no sweep, and `batching` is about all the sizes of one.
        if (
            index is None
            or diagnostic.key == "batching"
            or isinstance(tables.recording, RunRecording)
        ):
            return index in suboptimal, 0, 0
        case = tables.measurements[index].case
        return index in suboptimal, case.batch or 0, case.rate or 0

    chosen: dict[tuple[str, str], int | None] = {}
    for diagnostic, finding in sorted(found, key=order):
        chosen.setdefault((diagnostic.key, _model_of(finding, tables)), finding.case)
    return [(d, x) for d, x in found if chosen[d.key, _model_of(x, tables)] == x.case]


def _ranked(found: list[_Found], tables: Tables) -> list[_Found]:
    """Sort findings by their time, and leave out the descriptions that would distract."""
    found = _largest_first([*_by_loss(_of_one_case_each(_largest_first(found), tables))])
    # The time of each model's first cause, until that cause is reached.
    first_cause_ms = {
        _model_of(finding, tables): _time_ms(finding)
        for diagnostic, finding in reversed(found)
        if diagnostic.role is Role.CAUSE
    }
    kept, untimed = list[_Found](), list[_Found]()
    for diagnostic, finding in found:
        model = _model_of(finding, tables)
        cause_ms = first_cause_ms.get(model, -math.inf)
        factor = math.inf if diagnostic.role is Role.WORKLOAD else OUTWEIGHS
        is_crowded_out = _time_ms(finding) < factor * cause_ms or len(kept) >= MAX_FINDINGS
        if diagnostic.role is Role.CAUSE:
            first_cause_ms.pop(model, None)
            (untimed if math.isnan(finding.affected_ms) else kept).append((diagnostic, finding))
        elif diagnostic.role is Role.OBSERVATION or not is_crowded_out:
            kept.append((diagnostic, finding))
    # A cause without a time hides nothing, and ranks below all that was measured.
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
            "text": finding.full_text,
            "layers": list(finding.layers),
            "time_ms": finding.affected_ms,
            "command": finding.command or None,
        }
        for finding in diagnose(tables)
    ]
    return table(rows, columns.FINDINGS)
