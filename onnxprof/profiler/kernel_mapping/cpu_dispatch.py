"""Infers which implementation the CPU provider ran for a kernel, and why no faster one ran.

The runtime reports neither. Whether a kernel used the blocked layout (NCHWc) is read from the
optimized graph. The rest follows the dispatch rules in the runtime's source: nchwc_transformer.cc,
MLAS's convolve.cpp and snchwc.cpp, and the CPU provider's kernels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby, takewhile, zip_longest
from math import prod

from onnxprof.graph.graph import Graph, Node
from onnxprof.graph.op_types import REDUCTIONS, SOFTMAX_OPSET, family, is_integer
from onnxprof.profiler.kernel_mapping.rewrites import BLOCKED
from onnxprof.results.measurement import Kernel
from onnxprof.text import counted

# The runtime pads a count of channels to a whole block, but only if it is a multiple of this.
ALIGNMENT = 4
# A blocked convolution computes up to this many blocks of output channels at once.
BLOCKS_AT_ONCE = 4
# A loop over fewer elements than this spends more on its start than on them.
SHORT_RUN = 16
# The `accuracy_level` at which MatMulNBits computes in int8.
INT8_ACCURACY = 4
# The reductions that have vectorized paths, and the patterns of kept and reduced axes for those.
_FAST_REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")
_FAST_PATTERNS = ("", "K", "R", "KR", "RK", "KRK", "RKR")

# An implementation, and why it is slow or why no faster one ran. Either can be empty.
Dispatch = tuple[str, str]


def block_size(instruction_sets: list[str]) -> int:
    """Return the number of channels in a block of the NCHWc layout on x86."""
    return 16 if "avx512f" in instruction_sets else 8


@dataclass(frozen=True)
class Executed:
    """A kernel with its node in the optimized graph, and what the dispatch depends on."""

    kernel: Kernel
    node: Node
    graph: Graph
    # The channels in a block, or 0 if the processor is not x86.
    block: int
    opt: str | None
    opset: int

    @property
    def is_blocked(self) -> bool:
        return bool(BLOCKED.fullmatch(self.node.key))

    @property
    def dtype(self) -> str:
        return self.kernel.inputs[0][0]

    @property
    def shape(self) -> list[int]:
        return self.kernel.inputs[0][1]

    def constant(self, position: int) -> list[float] | None:
        value = self.graph.small_values.get(self.node.input(position))
        return None if value is None else list(value.ravel().tolist())


def dispatch(ran: Executed) -> Dispatch:
    rule = _RULES.get(family(ran.node.op))
    return rule(ran) if rule and ran.kernel.inputs and ran.kernel.outputs else ("", "")


def _conv(ran: Executed) -> Dispatch:
    if ran.node.op == "ConvInteger":
        return "im2col + int8 GEMM", "only QLinearConv has the fast int8 convolution kernels"
    if is_integer(ran.node.op):
        return "int8 convolution", _why_integers_are_slow(ran)
    kernel, groups = ran.kernel, ran.node.attributes.get("group", 1)
    if not kernel.kind.endswith("conv"):
        return "blocked depthwise convolution (NCHWc)", ""
    shapes = kernel.layer_inputs or [shape for _, shape in kernel.inputs]
    # On other processors, the rules differ from one release to the next.
    if not ran.block or ran.dtype != "float" or len(shapes) < 2:
        return "blocked convolution (NCHWc)" * ran.is_blocked, ""
    outputs, inputs, *window = shapes[1]
    pads, strides = (ran.node.attributes.get(name, ()) for name in ("pads", "strides"))
    is_pointwise = set(window) == {1} and not any(pads)
    if not ran.is_blocked:
        name = "GEMM" if is_pointwise and set(strides) <= {1} else "im2col + GEMM"
        name += f" for each of {groups:,} groups" * (groups > 1)
        why = _why_not_blocked(ran, outputs, inputs, len(window), groups)
        if not why and any(dtype == "float16" for dtype, _ in kernel.weights):
            why = "it is fp16 in the file, and in fp32 it would get a faster blocked (NCHWc) kernel"
        return name, why
    name = "pointwise" if is_pointwise and inputs >= ran.block else "direct"
    why = ""
    if groups > 1 and inputs == 1:
        name = "depthwise"
    elif outputs // groups <= ran.block:
        few = counted(outputs // groups, "output channel") + " in a group" * (groups > 1)
        why = (
            f"it has only {few}, and the kernel computes up to {BLOCKS_AT_ONCE * ran.block} at once"
        )
    if not why and (activation := ran.node.attributes.get("activation", "Relu")) != "Relu":
        why = f"its fused {activation} is a second pass over the output, which only Relu avoids"
    return f"blocked {name} convolution (NCHWc)", why


def _why_integers_are_slow(ran: Executed) -> str:
    why = "its activations are int8, and the fast x86 kernels need uint8 ones"
    return why * bool(ran.block and ran.dtype == "int8")


def _why_not_blocked(ran: Executed, outputs: int, inputs: int, rank: int, groups: int) -> str:
    """Return the first condition of the blocked layout that a float convolution fails."""
    block, needs = ran.block, "the faster blocked (NCHWc) kernels need"
    if rank != 2:
        return f"it is {rank}-D, and {needs} a 2-D convolution"
    if not all(map(ran.graph.is_fixed, filter(None, ran.node.inputs[1:3]))):
        return f"its weights are inputs or are computed in the call, and {needs} constants"
    if ran.opt != "all":
        return f"{needs} the highest optimization level"
    if groups == 1:
        if inputs >= block and inputs % ALIGNMENT:
            return f"it has {inputs} input channels, and {needs} a multiple of {ALIGNMENT}"
    elif inputs == 1 and outputs == groups:
        if groups % ALIGNMENT:
            return f"it has {groups} channels, and {needs} a multiple of {ALIGNMENT}"
    elif inputs % block or outputs // groups % block:
        has = f"its groups have {counted(inputs, 'input channel')} and {outputs // groups} output"
        return f"{has} channels each, and {needs} multiples of {block}"
    return ""


def _matmul(ran: Executed) -> Dispatch:
    node, result = ran.node, ran.kernel.outputs[0][1]
    if node.op == "MatMulNBits":
        is_float = node.attributes.get("accuracy_level", 0) != INT8_ACCURACY
        why = "without accuracy_level=4, it dequantizes its weights to float in every call"
        return f"{node.attributes.get('bits', 4)}-bit weight GEMM", why * is_float
    if is_integer(node.op):
        return "int8 GEMM", _why_integers_are_slow(ran)
    if ran.dtype == "double":
        return "fp64 GEMM", "a vector register holds half as many fp64 values as fp32 ones"
    if ran.dtype != "float":
        return f"{ran.dtype} MatMul", "only float and int8 have optimized GEMM kernels"
    is_packed = len(ran.graph.constants.get(node.input(1), ("", []))[1]) == 2
    if is_packed and ran.graph.is_fixed(node.input(1)):
        why = "it has one row, so it reads each weight for a single multiply-add"
        return "GEMM with prepacked weights", why * (prod(result[:-1]) == 1)
    if len(result) > 2 and len(ran.kernel.inputs[-1][1]) > 2 and (count := prod(result[:-2])) > 1:
        why = f"it makes {count:,} separate MatMuls of only {result[-2]}×{result[-1]} results each"
        return "batched GEMM", why * (min(result[-2:]) < SHORT_RUN)
    why = "its weights are inputs or are not 2-D, so they are packed again in every call"
    return "GEMM", why * (node.input(1) in ran.graph.constants)


def _broadcast(ran: Executed) -> Dispatch:
    """The runtime starts a new loop wherever either input changes between repeating and not."""
    shapes = [shape[::-1] for _, shape in ran.kernel.inputs[:2]]
    if len(shapes) < 2:
        return "", ""
    axes = [(a, b) for a, b in zip_longest(*shapes, fillvalue=1) if (a, b) != (1, 1)]
    if len(runs := [list(run) for _, run in groupby(axes, lambda x: (x[0] == 1, x[1] == 1))]) < 2:
        return "elementwise loop", ""
    length = prod(map(max, runs[0]))
    why = f"broadcasting restarts its loop every {counted(length, 'element')} of the last axes"
    return "broadcast loop", why * (length < SHORT_RUN)


def _power(ran: Executed) -> Dispatch:
    if ran.constant(1) in ([2], [3]):
        return "multiplication loop", ""
    return "scalar pow() for each element", "only the exponents 2 and 3 become multiplications"


def _reduction(ran: Executed) -> Dispatch:
    rank, given = len(ran.shape), ran.node.attributes.get("axes") or ran.constant(1)
    if ran.node.input(1) and given is None:
        return "", ""
    axes = {int(axis) % max(rank, 1) for axis in given or range(rank)}
    letters = ("KR"[axis in axes] for axis in range(rank))
    pattern = "".join(letter for letter, _ in groupby(letters))
    if pattern not in _FAST_PATTERNS:
        return "generic reduction", "its axes alternate between kept and reduced too often to merge"
    if ran.node.op not in _FAST_REDUCTIONS and len(pattern) > 1:
        return "generic reduction", "only sums, means, maxima and minima have vectorized paths"
    # Whether the other patterns get their fast path depends on sizes, threads and the release.
    return "vectorized reduction" * (pattern in ("R", "KR")), ""


def _transpose(ran: Executed) -> Dispatch:
    rank = len(ran.shape)
    order = ran.node.attributes.get("perm", range(rank)[::-1])
    moved = [axis for axis in order if ran.shape[axis] != 1]
    pairs = zip(moved[::-1], sorted(moved, reverse=True), strict=True)
    kept = [axis for axis, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
    if len(kept) == len(moved):
        return "plain copy", ""
    length = prod(ran.shape[axis] for axis in kept)
    why = f"it moves the last axes, so it copies only {counted(length, 'element')} in a row"
    return "strided copy", why * (length < SHORT_RUN)


def _gather(ran: Executed) -> Dispatch:
    length = prod(ran.shape[ran.node.attributes.get("axis", 0) % max(len(ran.shape), 1) + 1 :])
    why = f"each index copies only {counted(length, 'element')}"
    return "one copy for each index", why * (length < SHORT_RUN)


def _softmax(ran: Executed) -> Dispatch:
    axis = ran.node.attributes.get("axis", -1)
    if ran.opset < SOFTMAX_OPSET or not ran.shape:
        return "", ""
    if axis % len(ran.shape) != len(ran.shape) - 1:
        return "transposes + softmax", "its axis is not the last, so it transposes there and back"
    length = prod(ran.shape[-1:])
    return "softmax of each row", f"its rows have only {length} elements" * (length < SHORT_RUN)


def _pool(ran: Executed) -> Dispatch:
    window = prod(ran.node.attributes.get("kernel_shape", ()))
    why = f"it reads all {window:,} elements of the window again for each output"
    overlaps = window > SHORT_RUN * prod(ran.node.attributes.get("strides", ()))
    return "blocked pooling (NCHWc)" if ran.is_blocked else "pooling", why * overlaps


_RULES: dict[str, Callable[[Executed], Dispatch]] = {
    "Conv": _conv,
    "ConvTranspose": lambda _: ("GEMM + col2im", "it has no blocked (NCHWc) kernel"),
    "MatMul": _matmul,
    "Einsum": lambda _: ("transposes + batched GEMM", "it cannot use prepacked weights"),
    **dict.fromkeys(["Add", "Sub", "Mul", "Div", "Equal", "Less", "Greater"], _broadcast),
    "Pow": _power,
    **dict.fromkeys(REDUCTIONS, _reduction),
    "Transpose": _transpose,
    "Gather": _gather,
    **dict.fromkeys(["Softmax", "LogSoftmax"], _softmax),
    **dict.fromkeys(["MaxPool", "AveragePool"], _pool),
}
