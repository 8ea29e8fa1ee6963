"""Checks what the user asks of a search, before anything is exported or run."""

import math
from typing import Any, cast

from onnxprof.bench.planners.base import Planner
from onnxprof.errors import InputError
from onnxprof.extras import require_runtime
from onnxprof.passes.base import Safety
from onnxprof.passes.registry import RULES
from onnxprof.results.settings import Settings, listed, pick
from onnxprof.results.tune import Search

GOALS = ("throughput", "latency", "capacity")
_HOW_FAR = "Say how far with --max-error or --max-drop."


def search_for(
    settings: Settings,
    goal: str,
    fix: Any = None,
    only_layers: Any = None,
    skip_layers: Any = None,
    **limits: Any,
) -> Search:
    """`limits` have the names of the fields of `Search`."""
    require_runtime("Besides any runtime that it measures, tune")
    (chosen,) = pick("--goal", goal, GOALS)
    search = Search(cast(Any, chosen), max_drop=settings.max_drop, **limits)
    search.fixes = _fixes(fix or (), search)
    search.ignores_padding = any(RULES[key].cuts_padding for key in search.fixes)
    search.only_layers, search.skip_layers = (
        tuple(map(str, listed(each or ()))) for each in (only_layers, skip_layers)
    )
    for flag, limit, unit in (
        ("--max-p95", search.max_p95_ms, "ms"),
        ("--max-p99", search.max_p99_ms, "ms"),
        ("--max-memory", search.max_memory_mb, "MB"),
    ):
        if limit is not None and not 0 < limit < math.inf:
            kind = "time" if unit == "ms" else "size"
            raise InputError(f"{flag} must be a {kind} above 0, not {limit:g} {unit}.")
    if search.max_error is not None and not 0 <= search.max_error < math.inf:
        raise InputError(f"--max-error must be 0 or more, not {search.max_error:g}.")
    if settings.precision and not search.allows_loss:
        raise InputError(f"Changing --precision changes the outputs. {_HOW_FAR}")
    if (chosen == "capacity") != bool(search.max_p99_ms):
        raise InputError(
            "--goal capacity and --max-p99 go together. Give both, as in --max-p99 50ms."
        )
    if settings.rate or (settings.workers and chosen != "capacity"):
        raise InputError(
            "tune finds the rate itself. Use --goal capacity, which --workers narrows."
        )
    if settings.runs and chosen == "capacity":
        raise InputError("A rate must hold for some time. Give --budget in the place of --runs.")
    if settings.generate and chosen == "capacity":
        raise InputError("--generate is timed by itself. Drop it, or choose another --goal.")
    return search


def _fixes(given: Any, search: Search) -> tuple[str, ...]:
    """A mixed precision is made from the whole one, so its name stands for that."""
    names = [
        name.lower().removesuffix("_mixed")
        for text in listed(given)
        for name in str(text).replace(",", " ").split()
    ]
    keys = pick(
        "--fix", names, [key for key, rule in RULES.items() if rule.has_fix and not rule.restores]
    )
    for key in keys:
        if RULES[key].safety is Safety.LOSSY and not search.allows_loss:
            raise InputError(f"--fix {key} changes the outputs. {_HOW_FAR}")
    return keys


def check_one_workload(planner: Planner) -> None:
    if len(planner.host.settings.generate) > 1:
        raise InputError("tune needs one workload. Give --generate one number.")
    if len(points := planner.points()) > 1:
        lengths = [n for n, role in planner.inputs.roles.items() if role in ("past", "sequence")]
        flags = " and ".join(f"--dim {name}=N" for name in lengths)
        hint = (
            f"--generate N, or {flags}"
            if points[-1].phase == "decode"
            else "one size for each --dim"
        )
        raise InputError(f"tune needs one workload, and this has {len(points)}. Give {hint}.")
