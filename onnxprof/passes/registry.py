"""Lists every pass. When several are applied to one model, they run in this order."""

import importlib

from onnxprof.passes.base import Pass

# To add a pass, add its module here. The module lists its passes in `PASSES`.
_MODULES = """
    catalogue.unread_outputs catalogue.weights_as_inputs catalogue.already_optimized
    catalogue.fp16_in_fp32 catalogue.weights_dequantized catalogue.conv_integer catalogue.einsum
    catalogue.stft catalogue.batch_steps catalogue.scan_outputs catalogue.merge_copies
    catalogue.denormals
    layer_rewrites.arithmetic layer_rewrites.axes layer_rewrites.data_movement
    layer_rewrites.windows layer_rewrites.matmul
    catalogue.scalar_arithmetic catalogue.decoder_attention catalogue.transformer_fusions
    catalogue.attention_lengths
    catalogue.unaligned_channels catalogue.signed_activations catalogue.accuracy_level
    quantization.matmul quantization.whole_model quantization.fp16 quantization.gru
    winograd.rewrite
    catalogue.repeated_work catalogue.rows_singly catalogue.cut_padding catalogue.slow_load
    catalogue.zipmap catalogue.training_mode catalogue.all_logits
"""
_LOADED = [importlib.import_module(f"onnxprof.passes.{name}") for name in _MODULES.split()]
PASSES: dict[str, Pass] = {rewrite.key: rewrite for module in _LOADED for rewrite in module.PASSES}
# What each pass does, in one sentence.
SUMMARIES = {
    rewrite.key: rewrite.summary or (module.__doc__ or "").partition("\n")[0]
    for module in _LOADED
    for rewrite in module.PASSES
}
# Other passes can only change weights that are constant.
BEFORE_ALL = ("weights_as_inputs",)
# These bring a model into the plain float state that the quantizers start from.
BEFORE_QUANTIZING = BEFORE_ALL + tuple(
    "already_optimised fused_convolutions fp16_in_fp32 weights_dequantised conv_integer einsum "
    "scalar_arithmetic".split()
)
