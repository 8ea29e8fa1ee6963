"""What became of each change that a search tried, on a model or on a program."""

from typing import Any

from msgspec.structs import asdict

from onnxprof.bench.number_format import error_text, factor
from onnxprof.bench.statistics import Estimate
from onnxprof.report.case_tables import drop_cell
from onnxprof.report.summary import Table
from onnxprof.results.tune import Outcome, Trial
from onnxprof.text import some


def fix_rows(trials: list[Trial], model: str) -> list[dict[str, Any]]:
    return [
        asdict(each)
        | {
            "fix": each.name,
            "status": each.status.value,
            "reason": each.reason or None,
            "model": model,
            "quality_drop": each.score and each.score.drop,
        }
        for each in trials
    ]


def trials_table(every: list[Trial], title: str) -> Table:
    untried: dict[str, list[str]] = {}
    trials = []
    for trial in sorted(every, key=lambda each: each.status is not Outcome.KEPT):
        if trial.status is Outcome.NOT_TRIED:
            untried.setdefault(trial.reason, []).append(trial.name)
        else:
            trials.append(trial)
    if not trials:
        return Table.of("Not tried", {"<fix": map(", ".join, untried.values()), "<reason": untried})
    groups = "; ".join(f"{', '.join(names)} ({reason})" for reason, names in untried.items())
    ratios = (t.ratio and Estimate(t.ratio, t.ratio_low, t.ratio_high) for t in trials)
    metrics = some(each.score.metric for each in trials if each.score and each.output_error != 0)
    columns = {
        "<fix": (each.name for each in trials),
        "<status": (each.status.value for each in trials),
        "speed-up": (factor(each.inverse()) if each else "" for each in ratios),
        "error": (error_text(each.output_error, each.error_samples) for each in trials),
        "drop": (drop_cell(each.score) if each.output_error != 0 else "" for each in trials),
        "<reason": (each.reason for each in trials),
    }
    return Table.of(
        title,
        columns,
        groups and f"Not tried: {groups}.",
        legend="Each speed-up is over the best until then."
        + (metrics and f" Drops are by {metrics}."),
    )
