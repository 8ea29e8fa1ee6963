"""A decoder's attention as plain operators, which copy the whole cache for every token."""

import functools
from collections.abc import Callable

import numpy as np
import onnx

from onnxprof.graph.graph import Node
from onnxprof.inputs.decoder_io import use_of
from onnxprof.passes.base import Pass
from onnxprof.passes.control_flow import branch, copied, typed
from onnxprof.passes.editor import MICROSOFT, Editor
from onnxprof.profiler.attention_patterns import Attention, rotation
from onnxprof.profiler.diagnostics.decoder_attention import (
    attentions,
    find,
    layers_before,
    rotations,
)

# It hides a position as minus infinity does, but a row of it gives no NaN.
HIDDEN = np.float32(-1e30)


class _Scope:
    """Builds in one graph or body. What several layers need is made once, for the first."""

    def __init__(self, editor: Editor, past: str) -> None:
        self.editor, self._past = editor, past
        self._inputs = {use_of(value.name): value.name for value in editor.proto.graph.input}
        self.has_mask = "mask" in self._inputs
        self.once: Callable[..., str] = functools.cache(editor.add)
        self.numbers = functools.cache(lambda *values: editor.constant(np.array(values, np.int64)))
        self._hidden = editor.constant(HIDDEN)

    def _size(self, name: str, axis: int) -> str:
        return self.once("Gather", self.once("Shape", name), self.numbers(axis))

    def lengths(self) -> tuple[str, str, str]:
        """The batch, the new tokens, and all tokens. A shared cache's own shape would not tell."""
        batch, new = (self._size(self._inputs["ids"], axis) for axis in (0, 1))
        if self.has_mask:
            return batch, new, self._size(self._inputs["mask"], 1)
        return batch, new, self.once("Add", self._size(self._past, 2), new)

    def shape(self, node: Node, attention: Attention) -> str:
        """In the place of a Shape node that reads the cache or a copy of it."""
        batch, new, length = self.lengths()
        if node.inputs[0] not in attention.copies:
            length = self.once("Sub", length, new)
        repeated, transposed = attention.copies.get(node.inputs[0], (False, False))
        last = [length, self.numbers(attention.size)][:: -1 if transposed else 1]
        sizes = [batch, self.numbers(attention.heads if repeated else attention.cache_heads), *last]
        part = sizes[node.attributes.get("start") : node.attributes.get("end")]
        return str(self.editor.add("Concat", *part, axis=0))

    def flat(self, name: str, size: int) -> str:
        """With the axes batch, token and channel, as the fused kernels take it."""
        editor, turned = self.editor, rotation(self.editor.graph, name)
        read = {node.op: node.inputs[0] for node in layers_before(editor.graph, name)}
        if len(editor.context.types.get(read.get("Reshape", ""), ("", None))[1] or ()) == 3:
            x = read["Reshape"]
        else:
            name = turned[1] if turned else name
            x = read.get("Transpose") or editor.add("Transpose", name, perm=[0, 2, 1, 3])
            x = editor.add("Reshape", x, self.numbers(0, 0, -1))
        if not turned:
            return x
        half, rows = [self.numbers(n) for n in (0, size // 2, -1)], self.numbers(-1, size // 2)
        cos, sin = (self.once("Reshape", self.once("Slice", t, *half), rows) for t in turned[2:])
        return str(editor.add("RotaryEmbedding", x, self._rows(cos), cos, sin, domain=MICROSOFT))

    def _rows(self, table: str) -> str:
        """For each token, its row in a table that holds the angles of this call alone."""
        batch, new, _ = self.lengths()
        rows = self.once("NonZero", self.once("Expand", self.numbers(1), self._size(table, 0)))
        rows = self.once("Reshape", rows, self.once("Concat", self.numbers(-1), new, axis=0))
        return self.once("Expand", rows, self.once("Concat", batch, new, axis=0))

    def kernel_inputs(self, attention: Attention) -> list[str]:
        editor, (batch, new, length) = self.editor, self.lengths()
        query = self.flat(attention.query, attention.size)
        for op, factor in attention.factors:
            query = editor.add(op, query, factor)
        inputs = [query, *(self.flat(node.inputs[1], attention.size) for node in attention.appends)]
        inputs += [node.inputs[0] for node in attention.appends]
        last, total = (
            self.once("Cast", each, to=onnx.TensorProto.INT32)
            for each in (self.once("Sub", length, self.numbers(1)), length)
        )
        # The model's own mask stays, so that padding, windows and position biases still hold.
        square = self.once("Concat", self.numbers(1, 1), new, length, axis=0)
        bias = self.once("Expand", self.once("Max", attention.bias, self._hidden), square)
        return [*inputs, self.once("Expand", last, batch), total, "", "", "", bias]

    def kernel_takes_call(self) -> str:
        """The fused kernel refuses a batch in which several new tokens follow a cache."""
        (batch, new, length), one = self.lengths(), self.numbers(1)
        single = self.once("Or", self.once("Equal", batch, one), self.once("Equal", new, one))
        return self.once("Or", single, self.once("Equal", new, length))


def _fuse(scope: _Scope, attention: Attention, guarded: bool) -> None:
    """Put the fused kernel in the attention's place. If `guarded`, an If keeps the old nodes."""
    editor, inputs = scope.editor, scope.kernel_inputs(attention)
    softmax = next(node for node in attention.nodes if node.op == "Softmax")
    condition = scope.kernel_takes_call() if guarded else ""
    outside = editor.added(softmax.name) if guarded else []
    result, *caches = editor.add(
        "GroupQueryAttention",
        *inputs,
        domain=MICROSOFT,
        outputs=3,
        scale=attention.scale,
        num_heads=attention.heads,
        kv_num_heads=attention.cache_heads,
    )
    result = editor.add("Reshape", result, scope.numbers(0, 0, attention.heads, attention.size))
    result = editor.add("Transpose", result, perm=[0, 2, 1, 3])
    if guarded:
        like = np.zeros((), np.float32)
        fused = branch(editor.added(softmax.name), (typed(x, like) for x in (result, *caches)))
        replaced = {
            *attention.nodes,
            *attention.query_scaling,
            *rotations(editor.graph, attention),
        }
        names = [node.outputs[0] for node in (attention.last, *attention.appends)]
        layers = (node for node in editor.graph.nodes if node in replaced)
        plain = copied(editor, layers, dict.fromkeys(names, like))
        editor.adopt(outside)
        result, *caches = editor.add(
            "If", condition, outputs=3, then_branch=fused, else_branch=plain
        )
    for node, cache in zip(attention.appends, caches, strict=True):
        editor.hand_over(node, cache)
    editor.replace(attention.last, result, "GroupQueryAttention If", softmax)


def apply(editor: Editor, nodes: list[Node]) -> None:
    # A generation's usual call holds only the prompt. It makes no call that the kernel refuses, and
    # an If would keep it from updating the cache in place.
    fed = editor.observe([]) if editor.context.call else {}
    graph, scopes, work = editor.graph, {}, dict[Node, Attention]()
    for attention in (
        each for each in attentions(graph, editor.proto) if {*each.nodes} <= {*nodes}
    ):
        pasts = [node.inputs[0] for node in attention.appends]
        if (place := (attention.last.owner, attention.last.body)) not in scopes:
            scopes[place] = _Scope(editor, pasts[0])
        read = [*attention.copies, *pasts * scopes[place].has_mask]
        shapes = (node for name in read for node in graph.consumers[name] if node.op == "Shape")
        work |= {
            node: attention
            for node in (attention.last, *shapes)
            if (node.owner, node.body) == place
        }
    for node in (node for node in graph.nodes if node in work):
        scope, attention = scopes[node.owner, node.body], work[node]
        if node.op == "Shape":
            editor.replace(node, scope.shape(node, attention))
        else:
            _fuse(scope, attention, guarded=attention.appends[0].inputs[0] in fed)


PASSES = [Pass("decoder_attention", find, apply)]
