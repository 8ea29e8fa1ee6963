"""Says in one sentence what a change does, for readers who do not know its name."""

from onnxprof.passes.registry import SUMMARIES
from onnxprof.passes.user_rewrite import user_pass
from onnxprof.results.tune import Change
from onnxprof.text import counted

_SESSION_SETTINGS = {
    "shared_cache": "Update the key-value cache in place.",
    "bf16": "Compute MatMuls in bf16.",
    "arena": "Turn the CPU memory arena back on.",
    "memory_pattern": "Turn the planning of memory allocations back on.",
    "memory_reuse": "Turn the reuse of buffers back on.",
    "spinning": "Let idle threads spin instead of sleeping.",
    "prepacking": "Turn the prepacking of weights back on.",
    "sequential": "Run the operators one after another.",
    "all_optimisers": "Turn the disabled graph optimizers back on.",
    "no_memory_pattern": "Do not plan memory allocations in advance.",
    "no_arena": "Turn off the CPU memory arena.",
    "no_spinning": "Let idle threads sleep instead of spinning.",
    "gelu_approximation": "Use a faster approximation of GELU.",
}
_LEVELS = {
    "all": "Turn on all graph optimizations.",
    "extended": "Use all graph optimizations except layout changes.",
    "basic": "Use only the basic graph optimizations.",
}
_PROVIDER_OPTIONS = {
    "prefer_nhwc": "Run convolutions in the NHWC layout.",
    "cudnn_conv_algo_search": "Let cuDNN pick convolution algorithms by heuristic.",
    "use_tf32": "Compute in full fp32 instead of TF32.",
}
_FIXES = SUMMARIES | _SESSION_SETTINGS


def description(change: Change) -> str:
    """Return what a change does, or "" for a fix that this version does not have."""
    if change.is_mixed:
        return f"Like {change.fix}, but keep some layers in fp32."
    if text := _FIXES.get(change.fix or change.name):
        return text
    if own := user_pass(change.fix):
        return own.summary
    if change.slot == "provider":
        exactly = ", in full fp32" if change.provider_options else ""
        return f"Run on the {change.value} execution provider{exactly}."
    if change.provider_options:
        return _PROVIDER_OPTIONS.get(change.slot, "Set this option of the execution provider.")
    if change.slot == "opt":
        return _LEVELS.get(str(change.value), "Turn off graph optimizations.")
    if change.slot == "threads" and isinstance(change.value, int):
        return f"Use {counted(change.value, 'thread')}."
    if change.slot == "batch" and isinstance(change.value, int):
        return f"Pass {counted(change.value, 'sample')} in each call."
    return ""


def explained(change: Change) -> str:
    """Return a change's name, followed by what it does in brackets."""
    text = description(change).removesuffix(".")
    return f"{change.name} ({text[0].lower()}{text[1:]})" if text else change.name
