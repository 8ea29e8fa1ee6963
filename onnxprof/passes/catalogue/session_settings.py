"""Settings of the session that matter for some models. Only trying them tells for which."""

from onnxprof.passes.base import Match, ModelContext, Rule, Safety
from onnxprof.runtime.session_config import DISABLED_OPTIMISERS


def _always(_: ModelContext) -> Match:
    return Match([], anyway=True)


def _on_cpu(context: ModelContext) -> Match:
    return Match([], anyway=context.on_cpu)


def _with_a_pool(context: ModelContext) -> Match:
    return Match([], anyway=context.on_cpu and (context.measurement.case.threads or 1) > 1)


_DEFAULTS = {
    "arena": {"enable_cpu_mem_arena": "1"},
    "memory_pattern": {"enable_mem_pattern": "1"},
    "memory_reuse": {"enable_mem_reuse": "1"},
    "spinning": {"session.intra_op.allow_spinning": "1"},
    "prepacking": {"session.disable_prepacking": "0"},
    "sequential": {"execution_mode": "ORT_SEQUENTIAL"},
    "all_optimisers": {DISABLED_OPTIMISERS: ""},
}
RULES = [
    *(Rule(key, _always, options=options, restores=True) for key, options in _DEFAULTS.items()),
    Rule("no_memory_pattern", _always, options={"enable_mem_pattern": "0"}),
    Rule("no_arena", _on_cpu, options={"enable_cpu_mem_arena": "0"}),
    Rule("no_spinning", _with_a_pool, options={"session.intra_op.allow_spinning": "0"}),
    Rule(
        "gelu_approximation",
        lambda context: Match(context.nodes("Erf", "Gelu", "BiasGelu")),
        safety=Safety.LOSSY,
        options={"optimization.enable_gelu_approximation": "1"},
        all_or_none=True,
    ),
]
