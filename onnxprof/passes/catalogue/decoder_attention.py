"""Fuse a decoder's attention and rotary embedding, on the CPU in fp32.

Finds: Attention over a key-value cache that is written with plain operators.
Why it is slow: It runs as many small kernels, and copies the whole cache for every token.
Example: Concat, MatMul, Add, Softmax, MatMul -> RotaryEmbedding, GroupQueryAttention. The model's
    own mask stays, so outputs move only by rounding, except at padded positions.
Leaves alone: Attention that is not causal, whose mask depends on the tokens, or that caps its
    scores, and heads whose size is no multiple of 8. The fused kernel cannot take several new
    tokens after a filled cache at a batch size over 1, so an If keeps the plain kernels for such a
    call. With `--generate` the If is left out, which lets the cache be updated in place, and such a
    call then raises an error.
"""

import functools
from collections.abc import Callable

import numpy as np
import onnx

from onnxprof.graph.builder import GraphBuilder, typed
from onnxprof.graph.graph import Node
from onnxprof.graph.shapes import shape_of
from onnxprof.inputs.decoder_io import use_of
from onnxprof.passes.base import Pass
from onnxprof.passes.control_flow import copied
from onnxprof.passes.editor import MICROSOFT, Editor
from onnxprof.profiler.attention_patterns import Attention, rotation
from onnxprof.profiler.diagnostics import decoder_attention as diagnostic

# This bias hides a position as minus infinity does, but a whole row of it gives no NaN.
HIDDEN = np.float32(-1e30)


class _AttentionBuilder:
    """Adds the nodes that compute GroupQueryAttention's inputs to one graph or subgraph.

    A node that several attention layers need is added only once.
    """

    def __init__(self, editor: Editor, past: str) -> None:
        self.editor, self._past = editor, past
        self._inputs = {use_of(value.name): value.name for value in editor.proto.graph.input}
        self.has_mask = "mask" in self._inputs
        self.once: Callable[..., str] = functools.cache(editor.add)
        self.numbers = functools.cache(editor.shape)
        self._hidden = editor.constant(HIDDEN)

    def _size(self, name: str, axis: int) -> str:
        return self.once("Gather", self.once("Shape", name), self.numbers(axis))

    def lengths(self) -> tuple[str, str, str]:
        """Add nodes that compute the batch size, the new token count and the total token count."""
        batch, new = (self._size(self._inputs["ids"], axis) for axis in (0, 1))
        # The shape of a shared cache would not tell the length, but the mask does.
        if self.has_mask:
            return batch, new, self._size(self._inputs["mask"], 1)
        return batch, new, self.once("Add", self._size(self._past, 2), new)

    def shape(self, node: Node, attention: Attention) -> str:
        """Add nodes that recompute the result of a Shape `node` on the key-value cache.

        The node may also read a repeated or transposed copy of the cache.
        """
        batch, new, length = self.lengths()
        if node.inputs[0] not in attention.copies:
            length = self.once("Sub", length, new)
        repeated, transposed = attention.copies.get(node.inputs[0], (False, False))
        last = [length, self.numbers(attention.size)][:: -1 if transposed else 1]
        sizes = [batch, self.numbers(attention.heads if repeated else attention.cache_heads), *last]
        part = sizes[node.attributes.get("start") : node.attributes.get("end")]
        return self.editor.add("Concat", *part, axis=0)

    def flat(self, name: str, size: int) -> str:
        """Return attention's Q, K or V as [batch, token, channel], after any rotary embedding."""
        editor, rotary = self.editor, rotation(self.editor.graph, name)
        read = {node.op: node.inputs[0] for node in diagnostic.layers_before(editor.graph, name)}
        if len(shape_of(editor.context.types, read.get("Reshape", "")) or ()) == 3:
            x = read["Reshape"]
        else:
            name = rotary[1] if rotary else name
            x = read.get("Transpose") or editor.add("Transpose", name, perm=[0, 2, 1, 3])
            x = editor.add("Reshape", x, self.numbers(0, 0, -1))
        if not rotary:
            return x
        half, rows = [self.numbers(n) for n in (0, size // 2, -1)], self.numbers(-1, size // 2)
        cos, sin = (self.once("Reshape", self.once("Slice", t, *half), rows) for t in rotary[2:])
        return editor.add("RotaryEmbedding", x, self._rows(cos), cos, sin, domain=MICROSOFT)

    def _rows(self, table: str) -> str:
        """Add nodes that compute position ids 0, 1, 2, ... into a rotary embedding's `table`.

        The table of cosines or sines has a row for each of this call's tokens, and no others.
        """
        batch, new, _ = self.lengths()
        rows = self.once("NonZero", self.once("Expand", self.numbers(1), self._size(table, 0)))
        rows = self.once("Reshape", rows, self.once("Concat", self.numbers(-1), new, axis=0))
        return self.once("Expand", rows, self.once("Concat", batch, new, axis=0))

    def kernel_inputs(self, attention: Attention) -> list[str]:
        """Return the inputs of the GroupQueryAttention node that replaces this attention."""
        editor, (batch, new, length) = self.editor, self.lengths()
        query = self.flat(attention.query, attention.size)
        for op, factor in attention.factors:
            query = editor.add(op, query, factor)
        inputs = [query, *(self.flat(node.inputs[1], attention.size) for node in attention.appends)]
        inputs += [node.inputs[0] for node in attention.appends]
        last, total = (
            self.once("Cast", count, to=onnx.TensorProto.INT32)
            for count in (self.once("Sub", length, self.numbers(1)), length)
        )
        # The model's own mask stays, so that padding, windows and position biases still hold.
        square = self.once("Concat", self.numbers(1, 1), new, length, axis=0)
        bias = self.once("Expand", self.once("Max", attention.bias, self._hidden), square)
        return [*inputs, self.once("Expand", last, batch), total, "", "", "", bias]

    def kernel_takes_call(self) -> str:
        """Add nodes that test whether GroupQueryAttention supports the current call.

        It does not support a batch of several rows in which several new tokens follow a cache.
        """
        (batch, new, length), one = self.lengths(), self.numbers(1)
        single = self.once("Or", self.once("Equal", batch, one), self.once("Equal", new, one))
        return self.once("Or", single, self.once("Equal", new, length))


def _fuse(scope: _AttentionBuilder, attention: Attention, guarded: bool) -> None:
    """Replace one attention block with a GroupQueryAttention node.

    If `guarded`, an If runs the original nodes for calls that GroupQueryAttention does not support.
    """
    editor, inputs = scope.editor, scope.kernel_inputs(attention)
    softmax = next(node for node in attention.nodes if node.op == "Softmax")
    add = GraphBuilder(editor) if guarded else editor
    heads = {"num_heads": attention.heads, "kv_num_heads": attention.cache_heads}
    result, *caches = add.add_multi(
        "GroupQueryAttention", *inputs, outputs=3, domain=MICROSOFT, scale=attention.scale, **heads
    )
    result = add("Reshape", result, scope.numbers(0, 0, attention.heads, attention.size))
    result = add.transpose(result, [0, 2, 1, 3])
    if guarded:
        fused = add.body((typed(x, np.float32) for x in (result, *caches)), softmax.name)
        rotations = diagnostic.rotations(editor.graph, attention)
        replaced = {*attention.nodes, *attention.query_scaling, *rotations}
        names = [node.outputs[0] for node in (attention.last, *attention.appends)]
        layers = (node for node in editor.graph.nodes if node in replaced)
        plain = copied(editor, layers, dict.fromkeys(names, np.float32))
        result, *caches = editor.add_multi(
            "If", scope.kernel_takes_call(), outputs=3, then_branch=fused, else_branch=plain
        )
    for node, cache in zip(attention.appends, caches, strict=True):
        editor.absorb(node, cache)
    editor.replace(attention.last, result, "GroupQueryAttention If", softmax)


def apply(editor: Editor, nodes: list[Node]) -> None:
    # A generation's usual call holds only the prompt. It makes no call that the kernel refuses, and
    # an If would keep it from updating the cache in place.
    fed = editor.observe([]) if editor.context.call else {}
    graph, scopes, work = editor.graph, {}, dict[Node, Attention]()
    for attention in diagnostic.attentions(graph, editor.proto):
        if not {*attention.nodes} <= {*nodes}:
            continue
        pasts = [node.inputs[0] for node in attention.appends]
        if (place := (attention.last.owner, attention.last.body)) not in scopes:
            scopes[place] = _AttentionBuilder(editor, pasts[0])
        read = [*attention.copies, *pasts * scopes[place].has_mask]
        shapes = (node for name in read for node in graph.consumers[name] if node.op == "Shape")
        local = (node for node in (attention.last, *shapes) if (node.owner, node.body) == place)
        work |= dict.fromkeys(local, attention)
    for node in (node for node in graph.nodes if node in work):
        scope, attention = scopes[node.owner, node.body], work[node]
        if node.op == "Shape":
            editor.replace(node, scope.shape(node, attention))
        else:
            _fuse(scope, attention, guarded=attention.appends[0].inputs[0] in fed)


PASSES = [Pass("decoder_attention", diagnostic.find, apply)]
