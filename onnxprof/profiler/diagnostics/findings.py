"""A result's findings: the known causes with the commands that test them, and the rest."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

import oslex
import pandas as pd

from onnxprof.bench.number_format import number, percent
from onnxprof.graph.op_types import is_heavy, is_integer
from onnxprof.passes.base import Rule, Safety, Times
from onnxprof.passes.catalogue.slow_load import CALLS_PER_LOAD
from onnxprof.passes.registry import RULES
from onnxprof.profiler.diagnostics.decoder_step import decoding_findings
from onnxprof.profiler.diagnostics.load import load_findings
from onnxprof.profiler.diagnostics.old_findings import LEAST_EFFECT, Finding, case_findings, where
from onnxprof.profiler.diagnostics.sweeps import sweep_findings
from onnxprof.profiler.experiments import in_vain_text, measured_text, ratio_of, times_ms, winners
from onnxprof.profiler.program.functions import function_findings
from onnxprof.profiler.program.tables import program_findings, program_of, tune_command
from onnxprof.profiler.tables import Tables, table
from onnxprof.redaction import shell_line
from onnxprof.results import columns
from onnxprof.results.experiment import Experiment
from onnxprof.results.recording import Cause
from onnxprof.results.settings import KEYED, flag_of
from onnxprof.runtime.devices.providers import is_pytorch
from onnxprof.text import some

# Findings without a known cause only fill the list up to this many.
MOST_FINDINGS = 5
# These say why a model's calls take their time.
CAUSES = {*RULES, "repeated_calls", "batch_of_one"}
LOSSY = " --max-error 0.05"


def times_of(tables: Tables, index: int, layers: Iterable[str]) -> Times | None:
    """None if the case has no kernel times."""
    if index not in tables.timed:
        return None
    kernels, names, latency = tables.kernels_of[index], set(layers), tables.trusted[index]
    affected = [not names.isdisjoint(each) for each in kernels["layers"]]
    by_op_type = {str(k): ms for k, ms in kernels.groupby("op_type")["time_ms"].sum().items()}
    outside_ms = latency.value - kernels["time_ms"].sum() if latency else 0.0
    return Times(
        kernels["time_ms"][affected].sum(), by_op_type, outside_ms, tables.measurements[index]
    )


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
        flags = (word for each in measurement.inputs for word in oslex.split(each.flags))
        sizes = [word for word in flags if word.rpartition("=")[2].isdigit()]
        values["dim"] = list(dict.fromkeys(sizes))
    values["shape"] = [f"{k}={'x'.join(map(str, v))}" for k, v in settings.shape.items()]
    values["value"] = [f"{k}={','.join(map(str, v))}" for k, v in settings.value.items()]
    values |= {name: [f"{k}={v}" for k, v in getattr(settings, name).items()] for name in KEYED}
    values |= {name: list(getattr(settings, name)) for name in ("custom_ops", "python")}
    values |= {name: [v] for name in ("inputs", "weights") if (v := getattr(settings, name))}
    words += [str(w) for name, texts in values.items() if texts for w in (flag_of(name), *texts)]
    return shell_line(words)


def _finding(tables: Tables, index: int, cause: Cause, rule: Rule, command: str) -> Finding | None:
    times, latency = times_of(tables, index, cause.layers), tables.trusted[index]
    affected_ms, cost = math.nan, ""
    if times and latency and not rule.observe:
        affected_ms = rule.affected_ms(times)
        # The kernels are timed in another process, so their sum can exceed the latency.
        share = affected_ms / max(latency.value, latency.value - times.outside)
        if share < rule.least_share:
            return None
        cost = "" if rule.for_load else f" At stake: {number(affected_ms)} ms ({percent(share)})."
    elif rule.least_share > Rule.least_share:
        return None
    text = rule.cause.format(layers=some(cause.layers, 2), detail=cause.detail)
    command = _tested_by(tables, index, rule, command)
    text = f"{text}.{cost} {rule.advice}"
    return Finding(rule.key, affected_ms, text, cause.layers, index, where(tables, index), command)


def _tested_by(tables: Tables, index: int, rule: Rule, command: str) -> str:
    causes = tables.measurements[index].causes
    curable = rule.fix or rule.tuned or any(each.key == rule.fixed_by for each in causes)
    if not (command and curable):
        return ""
    return command + LOSSY if rule.safety is Safety.LOSSY else command


def _of_experiments(tables: Tables, index: int, command: str) -> Iterator[Finding]:
    """What a change saves on lifted layers is taken to hold for the others like them."""
    by_key: dict[str, list[tuple[float, Experiment]]] = defaultdict(list)
    whole = times_of(tables, index, ())
    if not whole or not (latency := tables.trusted[index]):
        return
    for each in winners(tables.measurements[index].experiments):
        before_ms, after_ms = times_ms(each)
        saved_ms = latency.value * (1 - ratio_of(each).value)
        if each.lifted:
            group, lifted = (
                times_of(tables, index, x) or whole for x in (each.layers, each.lifted)
            )
            saved_ms = min(before_ms - after_ms, lifted.layers * (1 - ratio_of(each).value))
            saved_ms *= group.layers / (lifted.layers or 1)
        by_key[each.key].append((min(saved_ms, latency.value), each))
    for key, wins in by_key.items():
        wins.sort(key=lambda win: -win[0])
        saved_ms = sum(ms for ms, _ in wins)
        if RULES[key].cause and saved_ms >= LEAST_EFFECT * latency.value:
            rule, best = RULES[key], wins[0][1]
            layers = list(
                dict.fromkeys(x for _, each in wins for x in (*each.lifted, *each.layers))
            )
            cause = rule.cause.format(layers=some(layers, 2), detail=best.detail)
            text = f"{cause}. {measured_text(best)} {rule.advice}"
            test = _tested_by(tables, index, rule, command)
            yield Finding(key, saved_ms, text, layers, index, where(tables, index), test)


def _of_case(tables: Tables, index: int, command: str) -> list[Finding]:
    if is_pytorch(tables.measurements[index].case.provider):
        return []
    causes = ((c, RULES[c.key]) for c in tables.measurements[index].causes if c.key in RULES)
    known = [
        finding for c, rule in causes if (finding := _finding(tables, index, c, rule, command))
    ]
    known += _of_experiments(tables, index, command)
    if any(each.cause == "cut_padding" for each in known):
        # Attention's time grows fastest with the padding, so its share says little of the model.
        known = [each for each in known if each.cause != "unfused_attention"]
    experiments = tables.measurements[index].experiments
    rest = case_findings(tables, index) if index in tables.timed else []
    told = set[str]()
    for place, each in enumerate(rest):
        if each.cause in ("under_ceiling", "dominant") and each.layers[0] not in told:
            told.add(each.layers[0])
            rest[place] = replace(each, text=each.text + in_vain_text(experiments, each.layers[0]))
    # What a cause with a fix explains is not described again.
    explained = {name for each in known if RULES[each.cause].fix for name in each.layers}
    rest = [x for x in rest if not (x.descriptive and x.layers and x.layers[0] in explained)]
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
        return [replace(each, affected_ms=each.affected_ms * steps) for each in known + rest]
    return known + rest


def _ranked(findings: list[Finding], tables: Tables) -> list[Finding]:
    """For each cause and model, the weightiest. Saying where the time is never hides why."""

    def model(finding: Finding) -> str:
        if finding.case is None:
            return finding.where or finding.text
        return tables.measurements[finding.case].case.model

    ranked = sorted(
        findings,
        key=lambda each: (math.isnan(each.affected_ms), -each.affected_ms, -(each.case or 0)),
    )
    firsts = {(each.cause, model(each)): each for each in reversed(ranked)}
    ranked = [each for each in ranked if firsts[each.cause, model(each)] is each]
    # A cause without a time hides nothing, and stands before the first mere description.
    untimed = [each for each in ranked if each.cause in RULES and math.isnan(each.affected_ms)]
    ranked = [each for each in ranked if not any(each is other for other in untimed)]
    waiting = {model(each) for each in ranked if each.cause in CAUSES}
    kept: list[Finding] = []
    for each in ranked:
        waiting -= {model(each)} if each.cause in CAUSES else set()
        if not (each.descriptive and (model(each) in waiting or len(kept) >= MOST_FINDINGS)):
            kept.append(each)
    place = next((at for at, each in enumerate(kept) if each.descriptive), len(kept))
    return [*kept[:place], *untimed, *kept[place:]]


def profile_findings(tables: Tables) -> list[Finding]:
    findings = [
        f for index in tables.measured for f in _of_case(tables, index, _command(tables, index))
    ]
    return _ranked(findings + sweep_findings(tables), tables)


def run_findings(tables: Tables) -> list[Finding]:
    """Their affected times are for the whole program."""
    program = program_of(tables)
    findings = [*program_findings(tables), *function_findings(program)]
    command = tune_command(tables)
    for session in program.sessions:
        if session.replay in tables.measured:
            for each in _of_case(tables, session.replay, command):
                for_load = each.cause in RULES and RULES[each.cause].for_load
                count = session.loads * CALLS_PER_LOAD if for_load else session.calls
                affected_ms, tried = (
                    each.affected_ms * count / program.overlap,
                    each.command and command,
                )
                findings.append(
                    replace(each, affected_ms=affected_ms, where=session.model, command=tried)
                )
    return _ranked(findings, tables)


def experiment_notes(tables: Tables) -> Iterator[str]:
    """The gains that are no fault."""
    for measurement in tables.measurements:
        for each in (x for x in winners(measurement.experiments) if x.key == "more_threads"):
            yield f"{measurement.case.model} leaves cores idle. {measured_text(each)}"


def findings_table(tables: Tables) -> pd.DataFrame:
    rows = [
        {
            "case": None if each.case is None else tables.ids[each.case],
            "cause": each.cause,
            "text": each.text,
            "layers": list(each.layers),
            "time_ms": each.affected_ms,
            "command": each.command or None,
        }
        for each in (run_findings if tables.recording.program else profile_findings)(tables)
    ]
    return table(rows, columns.FINDINGS)
