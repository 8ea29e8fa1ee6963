"""Finds the layers of the user's file that each kernel computes.

The runtime keeps no record of this, so it is rebuilt from three kinds of evidence:

- A *seed* is a layer that a kernel is named after.
- An *anchor* is a tensor whose name survived optimization.
- An *alias* is the source tensor that a renamed one stands for, carried through conversions.

A kernel covers the layers met on the way back from its outputs to tensors that other kernels made.
What cannot be mapped is `unknown`. It is never guessed.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from onnxprof.graph import op_types
from onnxprof.graph.graph import Graph, Node
from onnxprof.graph.op_types import family, is_heavy, is_integer
from onnxprof.profiler.kernel_mapping import rewrites
from onnxprof.profiler.kernel_mapping.fusion import Fusion, KernelNode
from onnxprof.results.measurement import Origin

CONTROL = ("If", "Loop", "Scan")
# The runtime fuses these from several layers, and names them after none.
GELUS = ("Gelu", "QuickGelu")


@dataclass(frozen=True)
class MappedKernel:
    """The layers that one kernel computes. `origin` tells a model's kernel from an inserted one."""

    origin: Origin
    layers: list[Node] = field(default_factory=list)
    # A further kernel of a layer that the runtime expanded into several.
    continued: bool = False
    # The kernel's node in the optimized graph, if that is known.
    node: Node | None = None


def map_to_layers(
    source: Graph, kernels: list[KernelNode], optimized: Graph | None
) -> dict[KernelNode, MappedKernel]:
    """Find the layers of each kernel. The kernels must be in an order that they can run in."""
    mapper = _LayerMapper(source, kernels, optimized)
    mapped = {kernel: mapper.map_kernel(kernel) for kernel in kernels}
    if optimized:
        _map_remaining_parts(mapped, optimized)
    return mapped


def _map_remaining_parts(mapped: dict[KernelNode, MappedKernel], optimized: Graph) -> None:
    """Find layers for the still unmapped kernels that came from splitting a layer into several.

    Such a kernel, a constant for example, gets the layer of the kernel that reads its output or
    whose subgraph contains it. `mapped` is updated in place.
    """
    kernel_of = {kernel.node: kernel for kernel in mapped}
    for kernel in reversed(mapped):
        if mapped[kernel].origin != "unknown" or not kernel.node:
            continue
        if not (waiting := [name for name in kernel.node.outputs if rewrites.EXPANDED.match(name)]):
            continue
        neighbors = [mapped[kernel_of[kernel.node.owner]]] if kernel.node.owner else []
        while waiting:
            for reader in optimized.consumers.get(waiting.pop(), ()):
                neighbors.append(neighbor := mapped[kernel_of[reader]])
                waiting += reader.outputs if neighbor.origin == "inserted" else ()
        layers = (layer for neighbor in neighbors for layer in neighbor.layers)
        if layer := next((layer for layer in layers if layer.op not in CONTROL), None):
            mapped[kernel] = MappedKernel("model", [layer], continued=True)


class _LayerMapper:
    """Assigns layers to kernels one kernel at a time, and remembers which layers are taken."""

    def __init__(self, source: Graph, kernels: list[KernelNode], optimized: Graph | None) -> None:
        self.source = source
        self.optimized = optimized
        self.by_key = {node.key: node for node in source.nodes}
        self.position = {node: index for index, node in enumerate(source.nodes)}
        self.same = rewrites.value_numbers(source)
        self.readers: dict[str, list[Node]] = defaultdict(list)
        for name, readers in source.consumers.items():
            self.readers[self.value(name)] += readers
        self.seeds: dict[KernelNode, Node] = {}
        self.seeded: set[Node] = set()
        self.named_ends: dict[KernelNode, str] = {}
        self._find_seeds(kernels)
        self.conversions = {k.node for k in kernels if k.node and self._converts(k)}
        # Anchors, by the kernel that writes them.
        nodes = [kernel.node for kernel in kernels if kernel.node]
        self.anchors = {name: n for n in nodes for name in n.outputs if name in source.producer}
        self.made = {self.value(name) for name in self.anchors}
        # The layer of each expansion, where the part that writes its output still shows that.
        self.expansions = {
            expansion: layer
            for node in nodes
            if (layer := source.producer.get(node.outputs[0]))
            if (expansion := rewrites.expansion(node.inputs)) and expansion[0] == layer.op
        }
        self.alias: dict[str, str] = {}
        self.inside: dict[str, Node] = {}
        self.owned: set[Node] = set()
        self.passed: set[Node] = set()

    def value(self, tensor: str) -> str:
        return self.same.get(tensor, tensor)

    def _find_seeds(self, kernels: list[KernelNode]) -> None:
        """Find the layer that each kernel is named after, trying exact names first."""
        # A kernel that the runtime adds may be named like a layer.
        for exact in (True, False):
            for kernel in kernels:
                self.seeded.update(filter(None, map(self._named, kernel.members)))
                if kernel in self.seeds or kernel.members:
                    continue
                layer = self.by_key.get(kernel.name) if exact else self._seed_from_name(kernel)
                if layer and layer not in self.seeded and self._may_seed(kernel, layer):
                    self.seeds[kernel] = layer
                    self.seeded.add(layer)

    def _named(self, name: str) -> Node | None:
        while name not in self.by_key:
            name, changes = rewrites.DECORATIONS.subn("", name, count=1)
            if not changes:
                return None
        return self.by_key[name]

    def _seed_from_name(self, kernel: KernelNode) -> Node | None:
        if not (blocked := rewrites.BLOCKED.fullmatch(kernel.name)):
            # OpenVINO names the kernel that writes a model's output after that output.
            written = self.source.producer.get(kernel.name) if kernel.greedy else None
            return self._named(kernel.name) or self._back_to(written, kernel) or written
        layer = self.source.producer.get(blocked[1])
        if layer:
            self.named_ends[kernel] = blocked[1]
        return layer if blocked[2] else self._back_to(layer, kernel)

    def _back_to(self, layer: Node | None, kernel: KernelNode) -> Node | None:
        """Walk upstream from `layer` to the first layer in the same operator family as `kernel`.

        For a Conv kernel that is named after its fused Relu, this finds the Conv layer.
        """
        while layer and family(layer.op) != family(kernel.op):
            if is_heavy(layer.op) or not (inputs := self.source.dynamic_inputs(layer)):
                return None
            layer = self.source.producer.get(inputs[0])
        return layer

    def _may_seed(self, kernel: KernelNode, layer: Node) -> bool:
        if family(kernel.op) == family(layer.op):
            return True
        if is_heavy(layer.op):
            return is_heavy(kernel.op)
        return kernel.op not in op_types.CONVERSIONS

    def _converts(self, kernel: KernelNode) -> bool:
        """Return whether a kernel was inserted only to change a layout, a type or a device."""
        is_conversion = kernel.op in op_types.CONVERSIONS
        if not is_conversion or kernel in self.seeds or self._expanded_op(kernel):
            return False
        written = kernel.node and self.source.producer.get(kernel.node.outputs[0])
        return not written or written.op != kernel.op or written in self.seeded

    def _expanded_op(self, kernel: KernelNode) -> str | None:
        node = kernel.node
        expansion = rewrites.expansion(node.inputs + node.outputs if node else ())
        return expansion[0] if expansion and kernel not in self.seeds else None

    def map_kernel(self, kernel: KernelNode) -> MappedKernel:
        inputs = self._input_aliases(kernel)
        if kernel.members:
            return self._map_partition(kernel)
        if self._converts(kernel):
            if kernel.node and inputs:
                self.alias[kernel.node.outputs[0]] = inputs[0]
            if kernel.node and kernel.node.inputs[0] in self.inside:
                self.inside[kernel.node.outputs[0]] = self.inside[kernel.node.inputs[0]]
            return MappedKernel("inserted")
        if (op := self._expanded_op(kernel)) and (part := self._map_part(kernel, op, inputs)):
            return part
        if part := self._map_blocked_part(kernel, inputs):
            return part
        ends = self._anchored_ends(kernel)
        seed = self.seeds.get(kernel) or (None if ends else self._reader(inputs, family(kernel.op)))
        if seed and not ends:
            ends = [self._extend(kernel, seed), *seed.outputs[1:]]
        if not ends and inputs and family(kernel.op) in GELUS:
            ends = self._gelu_end(inputs[0])
        if kernel.node:
            self.alias |= dict(zip(kernel.node.outputs, ends, strict=False))
        if layers := self._claim(kernel, seed, ends):
            return MappedKernel("model", layers)
        # The runtime duplicates nodes, such as a dequantization with two readers.
        copy = kernel.op in op_types.CONVERSIONS or "/duplicated" in kernel.name
        return MappedKernel("inserted" if copy else "unknown")

    def _input_aliases(self, kernel: KernelNode) -> list[str]:
        if not kernel.node or not self.optimized:
            return []
        names = self.optimized.dynamic_inputs(kernel.node)
        return [self.alias.get(name, name.removeprefix(rewrites.WIDENED)) for name in names]

    def _anchored_ends(self, kernel: KernelNode) -> list[str]:
        """Return a kernel's outputs under their names in the user's graph, or [] if those are lost.

        A renamed output is followed through the layout and type conversions that read it.
        """
        if not kernel.node or not self.optimized:
            return []
        names = (name.removeprefix(rewrites.WIDENED) for name in kernel.node.outputs)
        if ends := [name for name in names if name in self.source.producer]:
            return ends
        waiting = [kernel.node.outputs[0]]
        while waiting:
            for reader in self.optimized.consumers.get(waiting.pop(), ()):
                if reader in self.conversions:
                    name = reader.outputs[0].removeprefix(rewrites.WIDENED)
                    if name in self.source.producer:
                        return [name]
                    waiting.append(reader.outputs[0])
        return []

    def _free(self, layer: Node) -> bool:
        return layer not in self.owned and layer not in self.seeded

    def _reader(self, inputs: list[str], kind: str) -> Node | None:
        """Return the layer of operator family `kind` that reads `inputs[0]` and has no kernel yet.

        Return None if there is no such layer, or if there are several with different results.
        """
        readers = self.readers[self.value(inputs[0])] if inputs else []
        candidates = [node for node in readers if family(node.op) == kind and self._free(node)]
        values = {self.value(node.outputs[0]) for node in candidates}
        return candidates[0] if len(values) == 1 else None

    def _map_part(self, kernel: KernelNode, op: str, inputs: list[str]) -> MappedKernel | None:
        """Map a kernel to its layer, where the runtime split that layer into several kernels."""
        assert kernel.node
        started = [self.inside[name] for name in kernel.node.inputs if name in self.inside]
        expansion = rewrites.expansion(kernel.node.outputs + kernel.node.inputs)
        if known := self.expansions.get(expansion):
            started = [known]
        readers = (self._reader([name], op) for name in inputs)
        opened = (n for name in inputs for n in self.readers[self.value(name)] if n.op == op)
        layer = started[0] if started else next(filter(None, readers), None) or next(opened, None)
        if layer is None:
            return None
        for name in kernel.node.outputs:
            self.alias[name] = name if name in self.source.producer else layer.outputs[0]
            if rewrites.EXPANDED.match(name):
                self.inside[name] = layer
        continued = layer in self.owned
        self.owned.add(layer)
        self.made.update(map(self.value, layer.outputs))
        return MappedKernel("model", [layer], continued)

    def _map_blocked_part(self, kernel: KernelNode, inputs: list[str]) -> MappedKernel | None:
        """Map a kernel to a layer such as HardSwish that was split into several NCHWc kernels."""
        node, op = kernel.node, kernel.op
        if not node or kernel in self.seeds or not node.outputs[0].startswith("reorder"):
            return None
        started = next((self.inside[name] for name in node.inputs if name in self.inside), None)
        if not started and (op not in rewrites.FIRST_PARTS or self._reader(inputs, op)):
            return None
        if not (layer := started or self._reader(inputs, rewrites.FIRST_PARTS[op])):
            return None
        self.alias[node.outputs[0]] = layer.outputs[0]
        if op not in rewrites.LAST_PARTS:
            self.inside[node.outputs[0]] = layer
        self.owned.add(layer)
        self.made.add(self.value(layer.outputs[0]))
        return MappedKernel("model", [layer], continued=bool(started))

    def _map_partition(self, kernel: KernelNode) -> MappedKernel:
        seeds = filter(None, map(self._named, kernel.members))
        greedy = KernelNode(kernel.name, kernel.op, greedy=True)
        layers = [
            layer
            for seed in sorted(seeds, key=self.position.__getitem__)
            for layer in self._claim(greedy, seed, [self._extend(greedy, seed)])
        ]
        return MappedKernel("model" if layers else "unknown", layers)

    def _extend(self, kernel: KernelNode, seed: Node) -> str:
        """Return the output tensor of the last layer that a kernel fused after the layer `seed`."""
        end = self.named_ends.get(kernel, seed.outputs[0])
        in_blocked_layout = kernel in self.named_ends
        fusion: Fusion | None = Fusion.of(kernel, in_blocked_layout, self.source.producer[end].op)
        while fusion and (readers := self._free_readers(end, kernel)):
            if len(readers) > 1:
                return self._activation_end(end, readers) if fusion.takes_activation else end
            (layer,) = readers
            others = [name for name in self.source.dynamic_inputs(layer) if name != end]
            if fusion := fusion.after(layer.op, [self._is_made(name) for name in others]):
                end = layer.outputs[0]
        return end

    def _free_readers(self, tensor: str, kernel: KernelNode) -> list[Node]:
        """Return the layers that read a tensor, or [] if any is mapped to another kernel."""
        readers = [n for n in self.source.consumers.get(tensor, ()) if n.op != "Shape"]
        free = all(self._free(n) and not self._anchored_elsewhere(n, kernel) for n in readers)
        return readers if free else []

    def _anchored_elsewhere(self, layer: Node, kernel: KernelNode) -> bool:
        writer = self.anchors.get(layer.outputs[0])
        return writer is not None and writer is not kernel.node and writer not in self.conversions

    def _is_made(self, tensor: str) -> bool:
        """Return whether a tensor is an input, or was computed by an earlier kernel."""
        while (layer := self.source.producer.get(tensor)) and layer not in self.owned:
            if layer.op not in (*rewrites.NO_OPS, "DequantizeLinear"):
                return False
            tensor = layer.inputs[0]
        return True

    def _activation_end(self, tensor: str, readers: list[Node]) -> str:
        """Return the output of an activation `x * f(x)`, such as SiLU, where x is `tensor`.

        Return `tensor` itself if its readers do not form such an activation.
        """
        known, last, waiting = {tensor}, tensor, set(readers)
        while waiting:
            layer = min(waiting, key=self.position.__getitem__)
            waiting.remove(layer)
            fusable = layer.op in op_types.ELEMENTWISE and self._free(layer)
            if not fusable or not known.issuperset(self.source.dynamic_inputs(layer)):
                return tensor
            last = layer.outputs[0]
            known.add(last)
            if waiting:
                waiting.update(self.source.consumers.get(last, ()))
        return last

    def _gelu_end(self, tensor: str) -> list[str]:
        """Find a Gelu written as elementwise layers on `tensor`, and return [its output], or [].

        Other layers may read `tensor` too.
        """
        known, nonlinear = {tensor}, set[str]()
        waiting = set(self.source.consumers.get(tensor, ()))
        while waiting:
            layer = min(waiting, key=self.position.__getitem__)
            waiting.remove(layer)
            inputs, end = set(self.source.dynamic_inputs(layer)), layer.outputs[0]
            if layer.op not in op_types.ELEMENTWISE or not self._free(layer) or not known >= inputs:
                continue
            readers = self.source.consumers.get(end, ())
            if layer.op == "Mul" and inputs & nonlinear and inputs - nonlinear:
                # Gelu's factor of a half can come last.
                last = [x for x in readers if x.op == "Mul" and self._free(x) and self._halves(x)]
                return [last[0].outputs[0] if last else end]
            known.add(end)
            if inputs & nonlinear or layer.op in ("Erf", "Tanh", "Sigmoid"):
                nonlinear.add(end)
            waiting.update(readers)
        return []

    def _halves(self, layer: Node) -> bool:
        values = (self.source.small_values.get(name) for name in layer.inputs)
        return any(v is not None and v.size == 1 and v.item() == 0.5 for v in values)

    def _claim(self, kernel: KernelNode, seed: Node | None, ends: list[str]) -> list[Node]:
        """Assign layers to a kernel, by walking back from its output tensors, `ends`.

        The walk stops at the tensors that other kernels computed. Return the assigned layers.
        """
        writers = [self.source.producer[name] for name in ends if name in self.source.producer]
        waiting = [*writers, *([seed] if seed else [])]
        layers = []
        while waiting:
            layer = waiting.pop()
            if layer in self.owned or (layer is not seed and not self._free(layer)):
                continue
            if layer is seed or self._may_fuse(kernel, seed, layer):
                layers.append(layer)
                self.owned.add(layer)
            elif layer in self.passed or is_heavy(layer.op):
                continue
            self.passed.add(layer)
            # A no-op's result counts as equal to its input, but the walk must still go through it.
            same = self.value(layer.outputs[0]) if layer.op in rewrites.NO_OPS else None
            waiting += [
                self.source.producer[name]
                for name in self.source.dynamic_inputs(layer)
                if name in self.source.producer and name not in self.source.shape_only
                if self.value(name) not in self.made or self.value(name) == same
            ]
        self.made.update(self.value(name) for name in ends)
        return sorted(layers, key=self.position.__getitem__)

    def _may_fuse(self, kernel: KernelNode, seed: Node | None, layer: Node) -> bool:
        """Return whether a kernel could have fused a layer found upstream of its outputs."""
        kind = family(kernel.op)
        if layer.op in rewrites.NO_OPS:
            return kernel.op == layer.op and seed is None
        if is_heavy(layer.op):
            return (seed is None and kind == family(layer.op)) or kind in ("Attention", "Einsum")
        if layer.op in op_types.QUANTIZING or kernel.greedy:
            return True
        if is_integer(kernel.op) and layer.op in ("Relu", "Clip"):
            return True
        same_kind = seed is not None and (kernel.op == seed.op or is_heavy(kernel.op))
        if seed and same_kind and kind != "Attention":
            before = is_heavy(seed.op) and self.position[layer] < self.position[seed]
            fits_position = not before or layer.op in rewrites.INTO_INPUTS
            return fits_position and layer.op in rewrites.ABSORBS.get(kind, ())
        # Without the graph it is unknown where a fused kernel starts.
        return kernel.node is not None
