"""Checks what the user asks of a search, before anything is exported or run."""

import math
from typing import Any, cast

from msgspec import structs

from onnxprof.bench.planners.base import Planner
from onnxprof.errors import InputError
from onnxprof.extras import require_runtime
from onnxprof.passes.base import Effect
from onnxprof.passes.user_rewrite import LOSSY, user_pass
from onnxprof.results.settings import Settings, listed, pick
from onnxprof.results.tune import TuneRequest
from onnxprof.tuner.fixes import DEFAULTS, FIXES, cuts_padding
from onnxprof.tuner.user_fixes import checked_files, split_fixes

GOALS = ("throughput", "latency", "capacity")
_HOW_FAR = "Set a limit with --max-error or --max-drop."


def make_request(
    settings: Settings,
    goal: str,
    fix: Any = None,
    only_layers: Any = None,
    skip_layers: Any = None,
    **limits: Any,
) -> TuneRequest:
    """Validate the user's tuning options, and return them as a `TuneRequest`.

    `limits` are further fields of `TuneRequest`, such as `max_error`.
    """
    require_runtime("Besides any runtime that it measures, tune")
    (chosen,) = pick("--goal", goal, GOALS)
    request = TuneRequest(cast(Any, chosen), max_drop=settings.max_drop, **limits)
    fixes = _fixes(fix or (), request)
    request = structs.replace(
        request,
        fixes=fixes,
        ignores_padding=cuts_padding(fixes),
        only_layers=tuple(map(str, listed(only_layers or ()))),
        skip_layers=tuple(map(str, listed(skip_layers or ()))),
    )
    for flag, limit, kind, unit in (
        ("--max-p95", request.max_p95_ms, "time", "ms"),
        ("--max-p99", request.max_p99_ms, "time", "ms"),
        ("--max-memory", request.max_memory_mb, "size", "MB"),
    ):
        if limit is not None and not 0 < limit < math.inf:
            raise InputError(f"{flag} must be a {kind} above 0, not {limit:g} {unit}.")
    if request.max_error is not None and not 0 <= request.max_error < math.inf:
        raise InputError(f"--max-error must be 0 or more, not {request.max_error:g}.")
    if settings.precision and not request.allows_loss:
        raise InputError(f"Changing --precision changes the outputs. {_HOW_FAR}")
    if (chosen == "capacity") != bool(request.max_p99_ms):
        raise InputError(
            "--goal capacity and --max-p99 go together. Give both, as in --max-p99 50ms."
        )
    if settings.rate or (settings.workers and chosen != "capacity"):
        raise InputError(
            "tune finds the request rate itself, with --goal capacity. It takes no --rate, and "
            "takes --workers only with that goal."
        )
    if settings.runs and chosen == "capacity":
        raise InputError("A request rate is tested for a time. Give --budget instead of --runs.")
    if settings.generate and chosen == "capacity":
        raise InputError("--generate is timed by itself. Remove it, or choose another --goal.")
    return structs.replace(request, fix_files=checked_files(fixes, settings.timeout))


def _fixes(given: Any, request: TuneRequest) -> tuple[str, ...]:
    """Parse --fix into keys of `FIXES`, dropping any "_mixed" suffix from a built-in name."""
    known = [key for key in FIXES if key not in DEFAULTS]
    words = [word for value in listed(given) for word in split_fixes(value, known)]
    own = tuple(dict.fromkeys(filter(user_pass, words)))
    keys = pick("--fix", [word.removesuffix("_mixed") for word in words if word not in own], known)
    for key in keys:
        if FIXES[key].effect is Effect.LOSSY and not request.allows_loss:
            raise InputError(f"--fix {key} changes the outputs. {_HOW_FAR}")
    return (*own, *(key + LOSSY for key in own if request.allows_loss), *keys)


def check_one_workload(planner: Planner) -> None:
    if len(planner.host.settings.generate) > 1:
        raise InputError("tune needs one workload. Give --generate one number.")
    if len(points := planner.points()) > 1:
        hint = one_workload_hint(planner, "--generate N, or ")
        raise InputError(f"tune needs one workload, and this has {len(points)}. Give {hint}.")


def one_workload_hint(planner: Planner, for_decoders: str = "") -> str:
    """Name the flags that narrow a planner's workloads to one. `for_decoders` is another way."""
    if planner.points()[-1].phase != "decode":
        return "one value for each --dim and --size"
    lengths = [name for name, role in planner.inputs.roles.items() if role in ("past", "sequence")]
    return for_decoders + " and ".join(f"--dim {name}=N" for name in lengths)
