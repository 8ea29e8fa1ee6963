"""The shapes of the operators that can be benchmarked."""

from dataclasses import dataclass, field
from math import prod

import numpy as np

PASSES = ("forward", "backward-data", "backward-filter")
DTYPES = ("fp32", "fp16", "fp16-mixed", "int8", "int8-int32")
ADD_DTYPES = ("fp32", "uint8", "int8", "int32")

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Convolution:
    batch: int
    in_channels: int
    out_channels: int
    size: Sizes
    kernel: Sizes
    stride: Sizes
    # Before each axis, then after each, as in ONNX.
    pads: Sizes
    dilation: Sizes
    groups: int = 1
    # The user's layer is the transpose of this one, so its forward pass is backward-data.
    transposed: bool = False

    @property
    def slack(self) -> Sizes:
        """For each spatial axis, the padded input size minus the dilated filter size."""
        padded = np.add(self.size, np.reshape(self.pads, (2, -1)).sum(axis=0))
        window = np.multiply(self.dilation, np.subtract(self.kernel, 1)) + 1
        return tuple((padded - window).tolist())

    @property
    def input(self) -> Sizes:
        return (self.batch, self.in_channels, *self.size)

    @property
    def weight(self) -> Sizes:
        return (self.out_channels, self.in_channels // self.groups, *self.kernel)

    @property
    def output(self) -> Sizes:
        sizes = (slack // stride + 1 for slack, stride in zip(self.slack, self.stride, strict=True))
        return (self.batch, self.out_channels, *sizes)

    @property
    def flops(self) -> int:
        return 2 * prod(self.output) * prod(self.weight[1:])

    @property
    def elements(self) -> int:
        return prod(self.input) + prod(self.weight) + prod(self.output)

    def __str__(self) -> str:
        sizes = {"input": self.input, "weight": self.weight}
        sizes |= {"stride": self.stride, "pads": self.pads}
        sizes |= {"dilation": self.dilation} if max(self.dilation) > 1 else {}
        return ", ".join(f"{name} {'x'.join(map(str, size))}" for name, size in sizes.items())


@dataclass(frozen=True)
class MatMulShape:
    batch: int
    left: Sizes
    right: Sizes
    # Whether the right side is a weight, which the runtime can repack ahead of time.
    weighted: bool

    @property
    def output(self) -> Sizes:
        leading = np.broadcast_shapes(self.left[:-2], self.right[:-2])
        return (*leading, self.left[-2], self.right[-1])

    @property
    def flops(self) -> int:
        return 2 * prod(self.output) * self.left[-1]

    @property
    def elements(self) -> int:
        return prod(self.left) + prod(self.right) + prod(self.output)


@dataclass(frozen=True)
class Addition:
    batch: int
    size: Sizes

    @property
    def output(self) -> Sizes:
        return (self.batch, *self.size)

    @property
    def flops(self) -> int:
        return prod(self.output)

    @property
    def elements(self) -> int:
        return 3 * prod(self.output)

    def __str__(self) -> str:
        return f"two inputs of {'x'.join(map(str, self.output))}"


Shape = Convolution | MatMulShape | Addition


@dataclass(frozen=True)
class Entry:
    """A named operator to benchmark. `shape` is None for a layer that cannot be run on its own."""

    suite: str
    name: str
    shape: Shape | None
    layers: list[str] = field(default_factory=list)
    # The batch of the model that it was extracted from.
    batch: int | None = None
    # The type to run it in when none is asked for.
    dtype: str = "fp32"
