"""A result's findings: the known causes with the commands that test them, and the rest."""

import math
import shlex
from collections.abc import Iterable
from dataclasses import replace

import pandas as pd

from onnxprof.analysis.findings import Finding, case_findings, sweep_findings, where
from onnxprof.analysis.generation import decoding_findings
from onnxprof.analysis.load import load_findings
from onnxprof.analysis.program import program_findings, program_of, tune_command
from onnxprof.analysis.tables import Tables, table
from onnxprof.analysis.wording import number, percent
from onnxprof.fixes.catalogue import FIXES
from onnxprof.fixes.causes.slow_load import CALLS_PER_LOAD
from onnxprof.fixes.fix import Fix, Safety, Times
from onnxprof.model.op_types import is_heavy, is_integer
from onnxprof.results import columns
from onnxprof.results.recording import Cause
from onnxprof.results.settings import KEYED, flag_of
from onnxprof.text import some

# Findings without a known cause only fill the list up to this many.
MOST_FINDINGS = 5
LOSSY = " --max-error 0.05"


def times_of(tables: Tables, index: int, layers: Iterable[str]) -> Times | None:
    """None if the case has no kernel times."""
    if index not in tables.timed:
        return None
    kernels, names, latency = tables.kernels_of[index], set(layers), tables.trusted[index]
    own = [not names.isdisjoint(each) for each in kernels["layers"]]
    by_op_type = {str(k): ms for k, ms in kernels.groupby("op_type")["time_ms"].sum().items()}
    outside_ms = latency.value - kernels["time_ms"].sum() if latency else 0.0
    return Times(kernels["time_ms"][own].sum(), by_op_type, outside_ms, tables.measurements[index])


def _command(tables: Tables, index: int) -> str:
    """A search over this case's own workload. Empty for a model that has no file."""
    measurement, settings = tables.measurements[index], tables.recording.settings
    case = measurement.case
    given = next((each.given for each in tables.recording.sources if each.name == case.model), "")
    if not given or tables.recording.measured_by != "onnxprof":
        return ""
    words = ["onnxprof", "tune", f"./{given}" if given[0] == "-" else given, "--goal", "latency"]
    values: dict[str, list[object]] = {
        name: [getattr(case, name)]
        for name in ("provider", "threads", "opt", "batch", "generate")
        if getattr(settings, name) and getattr(case, name)
    }
    values["dim"] = [f"{name}={size}" for name, size in case.dims]
    if case.phase and not case.generate:
        # Only setting every length picks out one of a decoder's phases.
        flags = (word for each in measurement.inputs for word in shlex.split(each.flags))
        sizes = [word for word in flags if word.rpartition("=")[2].isdigit()]
        values["dim"] = list(dict.fromkeys(sizes))
    values["shape"] = [f"{k}={'x'.join(map(str, v))}" for k, v in settings.shape.items()]
    values["value"] = [f"{k}={','.join(map(str, v))}" for k, v in settings.value.items()]
    values |= {name: [f"{k}={v}" for k, v in getattr(settings, name).items()] for name in KEYED}
    values |= {name: list(getattr(settings, name)) for name in ("custom_ops", "python")}
    values |= {name: [v] for name in ("inputs", "weights") if (v := getattr(settings, name))}
    words += [str(w) for name, own in values.items() if own for w in (flag_of(name), *own)]
    return shlex.join(words)


def _finding(tables: Tables, index: int, cause: Cause, fix: Fix, command: str) -> Finding | None:
    times, latency = times_of(tables, index, cause.layers), tables.trusted[index]
    stake_ms, cost = math.nan, ""
    if times and latency:
        stake_ms = fix.stake(times)
        # The kernels are timed in another process, so their sum can exceed the latency.
        share = stake_ms / max(latency.value, latency.value - times.outside)
        if share < fix.least_share:
            return None
        cost = "" if fix.for_load else f" At stake: {number(stake_ms)} ms ({percent(share)})."
    elif fix.least_share > Fix.least_share:
        return None
    text = fix.cause.format(layers=some(cause.layers, 2), detail=cause.detail)
    curable = fix.cure or any(c.key == fix.cured_by for c in tables.measurements[index].causes)
    command = command and command + LOSSY * (fix.safety is Safety.LOSSY) if curable else ""
    text = f"{text}.{cost} {fix.advice}"
    return Finding(fix.key, stake_ms, text, cause.layers, index, where(tables, index), command)


def _of_case(tables: Tables, index: int, command: str) -> list[Finding]:
    causes = ((c, FIXES[c.key]) for c in tables.measurements[index].causes if c.key in FIXES)
    known = [found for c, fix in causes if (found := _finding(tables, index, c, fix, command))]
    rest = case_findings(tables, index) if index in tables.timed else []
    rest += load_findings(tables, index)
    if command and index in tables.timed and tables.measured[index].precision == "fp32":
        types = tables.kernels_of[index].groupby("op_type")["time_ms"].sum()
        if is_heavy(top := str(types.idxmax())) and not is_integer(top):
            lower = command + LOSSY
            rest = [replace(f, command=lower) if f.cause == "dominant" else f for f in rest]
    if index in tables.timed and tables.measured[index].phase == "decode":
        lower = command and command + LOSSY
        rest += [replace(each, command=lower) for each in decoding_findings(tables, index)]
        # A step is ranked by what it costs the whole generation.
        steps = (tables.measured[index].generate or 2) - 1
        return [replace(each, stake_ms=each.stake_ms * steps) for each in known + rest]
    return known + rest


def _ranked(found: list[Finding], tables: Tables) -> list[Finding]:
    """For each cause and model, the weightiest. Saying where the time is never hides why."""

    def model(finding: Finding) -> str:
        return (
            finding.where if finding.case is None else tables.measurements[finding.case].case.model
        )

    ranked = sorted(
        found, key=lambda each: (math.isnan(each.stake_ms), -each.stake_ms, -(each.case or 0))
    )
    firsts = {(each.cause, model(each)): each for each in reversed(ranked)}
    ranked = [each for each in ranked if firsts[each.cause, model(each)] is each]
    waiting = {model(each) for each in ranked if each.cause in FIXES}
    kept: list[Finding] = []
    for each in ranked:
        waiting -= {model(each)} if each.cause in FIXES else set()
        if not (each.descriptive and (model(each) in waiting or len(kept) >= MOST_FINDINGS)):
            kept.append(each)
    return kept


def profile_findings(tables: Tables) -> list[Finding]:
    found = [
        f for index in tables.measured for f in _of_case(tables, index, _command(tables, index))
    ]
    return _ranked(found + sweep_findings(tables), tables)


def run_findings(tables: Tables) -> list[Finding]:
    """Their stakes are for the whole program."""
    found = program_findings(tables)
    for use in program_of(tables).uses:
        if use.replay in tables.measured:
            for each in _of_case(tables, use.replay, tune_command(tables, use)):
                for_load = each.cause in FIXES and FIXES[each.cause].for_load
                count = use.loads * CALLS_PER_LOAD if for_load else use.calls
                found.append(replace(each, stake_ms=each.stake_ms * count, where=use.model))
    return _ranked(found, tables)


def findings_table(tables: Tables) -> pd.DataFrame:
    rows = [
        {
            "case": None if each.case is None else tables.ids[each.case],
            "cause": each.cause,
            "text": each.text,
            "layers": list(each.layers),
            "time_ms": each.stake_ms,
            "command": each.command or None,
        }
        for each in (run_findings if tables.recording.program else profile_findings)(tables)
    ]
    return table(rows, columns.FINDINGS)
