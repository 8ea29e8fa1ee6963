"""Write an Einsum as a MatMul.

Finds: An Einsum of two inputs that is a matrix multiplication.
Why it is slow: The runtime transposes and repacks the inputs of an Einsum in every call.
Example: Einsum("bsi,oi->bso") -> MatMul, with the weight transposed once in the file.
Leaves alone: Diagonals, sums over one input, and three or more inputs.
"""

from onnxprof.graph.builder import END
from onnxprof.graph.graph import Node
from onnxprof.passes.base import Pass
from onnxprof.passes.editor import Editor
from onnxprof.profiler.diagnostics.einsum import EinsumMatMul, as_matmul, find


def _ordered(editor: Editor, x: str, given: str, wanted: str) -> str:
    """Transpose a tensor whose axes have the `given` labels into the `wanted` order."""
    return editor.transpose(x, [given.index(label) for label in wanted])


def _sizes(editor: Editor, x: str, start: int, end: int) -> str:
    """Compute `x.shape[-start:-end]`, where a 0 leaves that side open."""
    return editor.sizes(x, -start, -end or END)


def _merged(editor: Editor, x: str, *groups: str) -> str:
    """Merge a tensor's last axes as einsum letters group them: "ab", "c" gives [..., a*b, c]."""
    if all(len(group) == 1 for group in groups):
        return x
    left = sum(map(len, groups))
    parts = [_sizes(editor, x, 0, left)]
    for group in groups:
        sizes = _sizes(editor, x, left, left - len(group)) if group else None
        parts.append(editor.add("ReduceProd", sizes) if sizes else editor.constant([1]))
        left -= len(group)
    return editor.reshape_exactly(x, *parts)


def _expand_summed_axes(editor: Editor, einsum: EinsumMatMul, a: str, b: str) -> tuple[str, str]:
    """Expand size-1 axes of `a` and `b` that are summed over: MatMul cannot broadcast those."""
    summed, columns, (left, right) = len(einsum.summed), len(einsum.columns), (a, b)
    if einsum.may_stretch[0]:
        left = editor.add("Expand", a, _sizes(editor, b, summed + columns, columns))
    if einsum.may_stretch[1]:
        right = editor.add("Expand", b, editor.shape(_sizes(editor, a, summed, 0), *[1] * columns))
    return left, right


def apply(editor: Editor, nodes: list[Node]) -> None:
    for node in nodes:
        p = as_matmul(node, editor.graph, editor.context.types)
        assert p
        a = _ordered(editor, p.inputs[0], p.a, p.batch + p.rows + p.summed)
        b = _ordered(editor, p.inputs[1], p.b, p.batch + p.summed + p.columns)
        a, b = _expand_summed_axes(editor, p, a, b)
        # Without a batch, MatMul takes the rows in any number of axes.
        left = _merged(editor, a, *[p.rows] * bool(p.batch), p.summed)
        right = _merged(editor, b, p.summed, p.columns)
        column_sizes = [_sizes(editor, b, len(p.columns), 0)] if p.columns else []
        if editor.graph.is_fixed(p.inputs[1]) and not p.may_stretch[1]:
            right = editor.constant(editor.value(right))
            column_sizes = [editor.constant(editor.value(x)) for x in column_sizes]
        result = editor.add("MatMul", left, right)
        if len(p.columns) != 1 or (p.batch and len(p.rows) != 1):
            parts = [_sizes(editor, result, 0, 2 if p.batch else 1)]
            if p.batch:
                parts.append(_sizes(editor, a, len(p.rows + p.summed), len(p.summed)))
            result = editor.reshape_exactly(result, *parts, *column_sizes)
        result = _ordered(editor, result, p.batch + p.rows + p.columns, p.out)
        editor.replace(node, result, "MatMul")


PASSES = [Pass("einsum", find, apply)]
