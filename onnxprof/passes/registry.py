"""Every rule, and the causes that they find in a measured model."""

import importlib

from msgspec.structs import replace

from onnxprof.errors import own_fault
from onnxprof.passes.base import ModelContext, Rule
from onnxprof.results.recording import Cause, Measurement
from onnxprof.runtime.plan import Plan

# Fixes that are combined are applied in this order.
_MODULES = (
    "unread_outputs weights_as_inputs already_optimized fp16_in_fp32 weights_dequantized "
    "conv_integer einsum stft batch_steps scan_outputs merge_copies denormals equal_forms "
    "scalar_arithmetic "
    "decoder_attention cache_copies transformer_fusions unaligned_channels signed_activations "
    "accuracy_level quantization.matmul quantization.whole_model quantization.gru "
    "repeated_work rows_singly cut_padding "
    "slow_load session_settings zipmap training_mode all_logits recurrent_loop unfused_attention "
    "mixed_ranges variations"
).split()

RULES: dict[str, Rule] = {
    rule.key: rule
    for name in (f".{x}" if "." in x else f".catalogue.{x}" for x in _MODULES)
    for rule in importlib.import_module(name, "onnxprof.passes").RULES
}


def with_causes(plan: Plan) -> Measurement:
    """Add the causes that the rules find to a plan's measurement, and name any check that fails.

    They are saved with the measurement, since a saved result is shown without its model.
    """
    context = ModelContext(plan.source, plan.measurement, plan.host.machine)
    causes, notes = [], list(plan.measurement.notes)
    for rule in RULES.values():
        try:
            if (
                rule.cause
                and not (rule.experiment or rule.observe)
                and (match := rule.check(context))
            ):
                causes.append(Cause(rule.key, [node.name for node in match.nodes], match.detail))
        except Exception as error:
            notes.append(
                f"The check for {rule.key} failed, so that cause of slowness may be missing from "
                f"the findings: {own_fault(error)}."
            )
    return replace(plan.measurement, causes=causes, notes=list(dict.fromkeys(notes)))
