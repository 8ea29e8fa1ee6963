"""Lists everything that --fix can name: passes, session settings and the user's rewrites."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from onnxprof.errors import InputError, own_fault
from onnxprof.inputs.decoder_io import can_share
from onnxprof.passes.base import Effect, Pass, Quantizer
from onnxprof.passes.quantization.whole_model import float_layers
from onnxprof.passes.registry import PASSES
from onnxprof.passes.user_rewrite import LOSSY, user_pass
from onnxprof.profiler.model_context import Match, ModelContext
from onnxprof.results.tune import Candidate, Change, Outcome, Trial, TuneRequest
from onnxprof.runtime.deadline import OutOfTime
from onnxprof.runtime.session_config import DISABLED_OPTIMIZERS

SPINNING = "session.intra_op.allow_spinning"


@dataclass(frozen=True)
class SessionSetting:
    """A change to how a session is opened or called, which leaves the model's file as it is."""

    # These mean the same as in a `Pass`.
    key: str
    find: Callable[[ModelContext], Match]
    options: Mapping[str, str]
    effect: Effect = Effect.EXACT
    gain: float = 0.15
    all_or_none: bool = True
    # The precision that it makes the runtime compute in, if it changes that.
    precision: str = ""
    # Whether it makes a generation update its key-value cache in place.
    shares_cache: bool = False


Fix = Pass | SessionSetting


def _always(_: ModelContext) -> Match:
    return Match([], anyway=True)


def _on_cpu(context: ModelContext) -> Match:
    return Match([], anyway=context.on_cpu)


def _has_gelu(context: ModelContext) -> Match:
    return Match(context.nodes("Erf", "Gelu", "BiasGelu"))


def _with_a_pool(context: ModelContext) -> Match:
    return Match([], anyway=context.on_cpu and (context.measurement.case.threads or 1) > 1)


# The runtime's default options. They are only tried to undo what a program has set.
DEFAULTS = {
    "arena": {"enable_cpu_mem_arena": "1"},
    "memory_pattern": {"enable_mem_pattern": "1"},
    "memory_reuse": {"enable_mem_reuse": "1"},
    "spinning": {SPINNING: "1"},
    "prepacking": {"session.disable_prepacking": "0"},
    "sequential": {"execution_mode": "ORT_SEQUENTIAL"},
    "all_optimisers": {DISABLED_OPTIMIZERS: ""},
}


def _can_share_cache(context: ModelContext) -> Match:
    unshared = context.generation and not context.generation.wiring["shared"]
    return Match([], anyway=bool(unshared and can_share(context.model)))


def _has_bf16(context: ModelContext) -> Match:
    """Match float MatMul and Gemm layers, but only on an Arm CPU with bf16 instructions."""
    real = context.on_cpu and "bf16" in context.machine.instruction_sets
    return Match(float_layers(context, "MatMul", "Gemm") if real else [])


_BF16 = {"mlas.enable_gemm_fastmath_arm64_bfloat16": "1"}
_FAST_GELU = {"optimization.enable_gelu_approximation": "1"}
SETTINGS = [
    SessionSetting("shared_cache", _can_share_cache, {}, gain=0.3, shares_cache=True),
    SessionSetting("bf16", _has_bf16, _BF16, Effect.LOSSY, gain=0.3, precision="bf16"),
    *(SessionSetting(key, _always, options, gain=0.08) for key, options in DEFAULTS.items()),
    SessionSetting("no_memory_pattern", _always, {"enable_mem_pattern": "0"}, gain=0),
    SessionSetting("no_arena", _on_cpu, {"enable_cpu_mem_arena": "0"}, gain=0),
    SessionSetting("no_spinning", _with_a_pool, {SPINNING: "0"}, gain=0),
    SessionSetting("gelu_approximation", _has_gelu, _FAST_GELU, Effect.LOSSY),
]


class _Fixes(dict[str, Fix]):
    """The built-in fixes by key. Looking up FILE.py:FUNCTION works too, and opens no file."""

    def __missing__(self, key: str) -> Fix:
        if rewrite := user_pass(key):
            return rewrite
        raise KeyError(key)

    def get(self, key: str) -> Fix | None:  # type: ignore[override]
        return super().get(key) or user_pass(key)


FIXES = _Fixes({**PASSES, **{setting.key: setting for setting in SETTINGS}})
_ORDER = {key: place for place, key in enumerate(FIXES)}
# A setting that changes the precision is matched where a conversion would be: on the fp32 model.
_ORDER |= {setting.key: _ORDER["fp16"] for setting in SETTINGS if setting.precision}


def _place(key: str) -> tuple[int, str]:
    """Return a fix's place in the order of applying. The user's rewrites see the model first."""
    return (_ORDER[key], "") if key in _ORDER else (-1, key)


def is_users(change: Change) -> bool:
    return user_pass(change.fix) is not None


def proposable(request: TuneRequest, trials: Iterable[Trial]) -> Iterator[Fix]:
    """Yield the user's own rewrites in the order of applying, and then every built-in fix.

    A user's rewrite is first validated as an exact one, which needs no confidence bound. If it
    fails that and the request allows a loss, it is tried again as a lossy one.
    """
    refused = (t for t in trials if t.status is Outcome.OVER_LIMIT and not t.taken_out)
    inexact = {trial.change.fix for trial in refused if trial.faulty}
    for key in sorted(request.fixes, key=_place):
        if key not in FIXES and not key.endswith(LOSSY):
            yield FIXES[key + LOSSY if key in inexact and key + LOSSY in request.fixes else key]
    yield from FIXES.values()


class MatcherError(InputError):
    """A fix's `find` function raised an exception. The search goes on without that fix."""


def find_match(fix: Fix, context: ModelContext) -> Match:
    """Return the layers that a fix applies to. Raise `MatcherError` if its matcher fails."""
    try:
        return fix.find(context)
    except OutOfTime:
        raise
    except Exception as error:
        raise MatcherError(f"the check for {fix.key} failed: {own_fault(error)}") from error


def precision_of(fix: Fix) -> str:
    """Return the precision that a fix converts to, such as "int8", or "" if it converts nothing."""
    return fix.precision if isinstance(fix, Quantizer | SessionSetting) else ""


def is_lossy(change: Change) -> bool:
    fix = FIXES.get(change.fix)
    return fix.effect is Effect.LOSSY if fix else change.slot == "provider"


def calibrates(fix: Fix) -> bool:
    return isinstance(fix, Quantizer) and fix.calibrates


def uses_calibration_set(change: Change) -> bool:
    """Return whether a change is fitted to samples: by its ranges, or by the layers it skips."""
    return bool(change.fix) and (calibrates(FIXES[change.fix]) or change.is_mixed)


def cuts_padding(keys: Iterable[str]) -> bool:
    return any(key and FIXES[key].effect is Effect.EXACT_UNPADDED for key in keys)


def shortens_load(candidate: Candidate) -> bool:
    return any(change.fix in PASSES and PASSES[change.fix].for_load for change in candidate)


def needs_screening(fix: Fix) -> bool:
    """Return whether a pass may only be applied to layers on which it was measured to be faster."""
    return isinstance(fix, Pass) and bool(fix.screening and fix.screening.required)


def fixes_of(candidate: Candidate) -> list[tuple[Fix, Change]]:
    """Return (fix, its `Change` in `candidate`) for each fix, in the order they are applied."""
    fixes = [(FIXES[change.fix], change) for change in candidate if change.fix]
    return sorted(fixes, key=lambda pair: _place(pair[0].key))


def passes_of(candidate: Candidate) -> list[tuple[Pass, Change]]:
    return [(fix, change) for fix, change in fixes_of(candidate) if isinstance(fix, Pass)]


def with_effect(candidate: Iterable[Change], effect: Effect) -> list[Change]:
    return [change for change in candidate if change.fix and FIXES[change.fix].effect is effect]


def applied_before(candidate: Candidate, fix: Fix) -> Candidate:
    """Return the candidate without this fix, and without those that are applied after it."""
    return tuple(change for change in candidate if _place(change.fix) < _place(fix.key))
