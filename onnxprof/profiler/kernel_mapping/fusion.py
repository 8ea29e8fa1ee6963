"""Predicts which following layers, such as an Add or a Relu, a kernel may have fused."""

from dataclasses import dataclass, replace
from typing import Self

from onnxprof.graph.graph import Node
from onnxprof.graph.op_types import ACTIVATIONS, ELEMENTWISE, family, is_integer
from onnxprof.profiler.kernel_mapping.rewrites import INTO_WEIGHTS, NO_OPS


@dataclass(frozen=True, eq=False)
class KernelNode:
    """An executed kernel whose layers are to be found.

    `node` is its node in the runtime's optimized graph, or None if that graph is not available.
    """

    name: str
    op: str
    node: Node | None = None
    # The names of the nodes that went into a compiled partition.
    members: tuple[str, ...] = ()
    # A provider's own kernel, which fuses any elementwise layers that follow it.
    greedy: bool = False


@dataclass(frozen=True)
class Fusion:
    """Which kinds of following layer, such as an Add or a Relu, a kernel can still fuse.

    The runtime fuses them in the order of the fields below.
    """

    # A scale or a shift that goes into its weights, then a sum, then one activation.
    takes_scale: bool
    takes_sum: bool
    takes_activation: bool
    # A Relu or a Clip that leaves no mark, since integer arithmetic clamps anyway.
    takes_clamp: bool
    greedy: bool

    @classmethod
    def of(cls, kernel: KernelNode, in_blocked_layout: bool, last_op: str) -> Self:
        """Return which layer types a kernel may fuse after `last_op`, its last known layer."""
        kind, node, greedy = family(kernel.op), kernel.node, kernel.greedy
        # Without the optimized graph, a convolution is assumed to have fused all that it can.
        assumed_conv = node is None and kind == "Conv"
        is_float_conv = kernel.op.endswith("Conv") and not is_integer(kernel.op)
        takes_sum = is_float_conv and len(node.inputs) > 3 if node else greedy or assumed_conv
        weighted = kind in ("Conv", "ConvTranspose", "MatMul") or greedy
        evidence = bool(node or greedy or assumed_conv or "MatMulAddFusion" in kernel.name)
        unfinished = greedy or last_op not in ACTIVATIONS
        activated = bool(node and node.attributes.get("activation"))
        return cls(
            # In a blocked layout, the kernel's name already tells what went into the weights.
            takes_scale=weighted and evidence and not in_blocked_layout and kernel.op != "MatMul",
            takes_sum=takes_sum and unfinished,
            takes_activation=greedy or (unfinished and activated),
            takes_clamp=is_integer(kernel.op) or (assumed_conv and unfinished),
            greedy=greedy,
        )

    def after(self, op: str, others_ready: list[bool]) -> Self | None:
        """Return the state after fusing a following layer of type `op`, or None if it cannot fuse.

        `others_ready` says, for each other input of that layer, whether it is already computed.
        """
        again = self.greedy
        if op in NO_OPS or op == "QuantizeLinear":
            return self
        if others_ready:
            summed = op in ("Add", "Sum") and self.takes_sum and all(others_ready)
            return replace(self, takes_scale=again, takes_sum=again) if summed else None
        if op in INTO_WEIGHTS and self.takes_scale:
            return self
        if op in ("Relu", "Clip") and self.takes_clamp:
            return replace(self, takes_scale=False, takes_sum=False)
        if op in ELEMENTWISE and self.takes_activation:
            return replace(self, takes_scale=again, takes_sum=again, takes_activation=again)
        return None
