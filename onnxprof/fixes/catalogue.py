"""Every fix, and the causes that they see in a measured model."""

import importlib

from msgspec.structs import replace

from onnxprof.fixes.fix import Fix, Scene
from onnxprof.measure.plan import Plan
from onnxprof.results.recording import Cause, Measurement

# Fixes that are combined are applied in this order. With equal stakes, they are tried in it too.
_MODULES = (
    "weights_as_inputs already_optimised fp16_in_fp32 weights_dequantised conv_integer einsum stft "
    "decoder_attention cache_copies "
    "unaligned_channels signed_activations accuracy_level float_products float_model slow_load "
    "session_settings zipmap training_mode all_logits recurrent_loop unfused_attention"
).split()

FIXES: dict[str, Fix] = {
    fix.key: fix
    for name in _MODULES
    for fix in importlib.import_module(f"onnxprof.fixes.causes.{name}").FIXES
}


def with_causes(plan: Plan) -> Measurement:
    """They are saved with the measurement, since a saved result is shown without its model."""
    scene = Scene(plan.source, plan.measurement, plan.host.machine)
    causes = [
        Cause(fix.key, [node.name for node in seen.nodes], seen.detail)
        for fix in FIXES.values()
        if fix.cause and (seen := fix.see(scene))
    ]
    return replace(plan.measurement, causes=causes)
