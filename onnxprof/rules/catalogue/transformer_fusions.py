"""The runtime's offline optimiser for transformers, which fuses more than a session does."""

import onnx

from onnxprof.errors import NothingToFix
from onnxprof.inputs.wiring import caches_of
from onnxprof.model.file import graphs
from onnxprof.model.graph import Node
from onnxprof.model.signature import signature_of, with_signature
from onnxprof.rules.editing import MICROSOFT, Editor
from onnxprof.rules.rule import Match, Rule, RuleContext

# The optimiser writes LayerNormalization, which is no valid operator before this opset.
LAYER_NORM_OPSET = 17


def check(context: RuleContext) -> Match:
    """A decoder's attention has a rule of its own."""
    graph = context.graph
    products = [node for node in context.nodes("MatMul") if len(graph.dynamic_inputs(node)) == 2]
    if not products or not context.nodes("Softmax") or caches_of(context.model):
        return Match([])
    norms = context.nodes("Softmax", "LayerNormalization", "ReduceMean", "Erf", "Gelu")
    return Match(products + norms)


def _fused(model: onnx.ModelProto) -> int:
    return sum(node.domain == MICROSOFT for scope in graphs(model.graph) for node in scope.node)


def fix(editor: Editor, _: list[Node]) -> None:
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_by_fusion

    model, signature, before = editor.proto, signature_of(editor.proto), _fused(editor.proto)
    if editor.opset < LAYER_NORM_OPSET:
        model = onnx.version_converter.convert_version(model, LAYER_NORM_OPSET)
        model.ir_version = max(model.ir_version, 8)
    options = FusionOptions("bert")
    # The projections then stay matrix products, which every lower precision can take.
    options.use_multi_head_attention = True
    # Its default reads a mask as a length, which is wrong for padding on the left.
    options.use_raw_attention_mask(True)
    model = optimize_by_fusion(model, "bert", optimization_options=options).model
    if _fused(model) == before:
        raise NothingToFix("the optimiser found nothing to fuse")
    if MICROSOFT not in {each.domain for each in model.opset_import}:
        model.opset_import.add(domain=MICROSOFT, version=1)
    editor.proto = with_signature(model, signature)


RULES = [Rule("transformer_fusions", check, fix=fix, all_or_none=True)]
