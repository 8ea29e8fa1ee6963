"""Which of the layers that follow its main one a kernel can have taken in."""

from dataclasses import dataclass, replace
from typing import Self

from onnxprof.graph.graph import Node
from onnxprof.graph.op_types import ACTIVATIONS, ELEMENTWISE, family, is_integer
from onnxprof.profiler.kernel_mapping.rewrites import INTO_WEIGHTS, NO_OPS


@dataclass(frozen=True, eq=False)
class FusionStep:
    """A kernel to place. Without the optimised graph, only its name and type are known."""

    name: str
    op: str
    node: Node | None = None
    # The names of the nodes that went into a compiled partition.
    members: tuple[str, ...] = ()
    # A provider's own kernel, which takes in any elementwise layers that follow it.
    greedy: bool = False


@dataclass(frozen=True)
class Fusion:
    """What a kernel can still take in. The runtime fuses in the order of these fields."""

    # A scale or a shift that goes into its weights, then a sum, then one activation.
    takes_scale: bool
    takes_sum: bool
    takes_activation: bool
    # A Relu or a Clip that leaves no mark, since integer arithmetic clamps anyway.
    takes_clamp: bool
    greedy: bool

    @classmethod
    def of(cls, step: FusionStep, in_blocked_layout: bool, last_op: str) -> Self:
        """`last_op` is the type of the last layer that the kernel is already known to hold."""
        kind, node, greedy = family(step.op), step.node, step.greedy
        # Without the optimised graph, a convolution is assumed to have fused all that it can.
        unseen_conv = node is None and kind == "Conv"
        takes_sum = greedy or unseen_conv
        if node:
            takes_sum = (
                step.op.endswith("Conv") and not is_integer(step.op) and len(node.inputs) > 3
            )
        weighted = kind in ("Conv", "ConvTranspose", "MatMul") or greedy
        evidence = bool(node or greedy or unseen_conv or "MatMulAddFusion" in step.name)
        unfinished = greedy or last_op not in ACTIVATIONS
        return cls(
            # In a blocked layout, the kernel's name already tells what went into the weights.
            takes_scale=weighted and evidence and not in_blocked_layout and step.op != "MatMul",
            takes_sum=takes_sum and unfinished,
            takes_activation=greedy
            or bool(unfinished and node and node.attributes.get("activation")),
            takes_clamp=is_integer(step.op) or (unseen_conv and unfinished),
            greedy=greedy,
        )

    def after(self, op: str, others_ready: list[bool]) -> Self | None:
        """What is left after taking in the next layer, or None if that layer cannot be taken.

        `others_ready` says, for each other input of that layer, whether it has been computed.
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
