"""Replaces layers of a model that is in memory. It runs the runtime, so it belongs in a child."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxprof.errors import InputError
from onnxprof.measure.providers import CPU
from onnxprof.model.file import bodies, graphs
from onnxprof.model.graph import Node, read_graph, sort_nodes
from onnxprof.model.model import drop_inputs, save_whole
from onnxprof.model.names import Namer
from onnxprof.model.shapes import Type

MICROSOFT = "com.microsoft"
# The opset from which each of these takes its axes or its pads as an input, not as an attribute.
_INPUTS_FROM = {"Slice": 10, "Pad": 11, "ReduceMax": 18}


@dataclass(frozen=True)
class Bench:
    """What a cure may need besides the model."""

    folder: Path = Path()
    instruction_sets: list[str] = field(default_factory=list)
    # The `.npz` files of the inputs to calibrate on.
    samples: list[str] = field(default_factory=list)
    types: dict[str, Type] = field(default_factory=dict)
    spared: list[str] = field(default_factory=list)
    int8_recipe: str = "auto"
    on_cpu: bool = True


def open_session(model: onnx.ModelProto | Path, **settings: Any) -> Any:
    import onnxruntime as ort

    options = ort.SessionOptions()
    for name, value in ({"log_severity_level": 3} | settings).items():
        setattr(options, name, value)
    source = str(model) if isinstance(model, Path) else model.SerializeToString()
    return ort.InferenceSession(source, options, [CPU.full_name])


class Editor:
    """`add` makes nodes, and `replace` puts those that it has just made in a layer's place.

    `graph` describes the model as it was given. Its tensor names must be unique across bodies.
    """

    def __init__(self, proto: onnx.ModelProto, bench: Bench) -> None:
        if proto.ir_version < 4:
            drop_inputs(proto, {tensor.name for tensor in proto.graph.initializer})
        sort_nodes(proto.graph)
        self.proto, self.bench, self.graph = proto, bench, read_graph(proto)
        self.opset = max(o.version for o in proto.opset_import if o.domain in ("", "ai.onnx"))
        nodes = [node for scope in graphs(proto.graph) for node in scope.node]
        self.protos = {node.name: node for node in nodes}
        self._makers = {name: node for node in nodes for name in node.output}
        self._stored = {t.name: t for scope in graphs(proto.graph) for t in scope.initializer}
        inputs = {value.name for scope in graphs(proto.graph) for value in scope.input}
        self._tensors = Namer({*self._makers, *self._stored, *inputs}, "_")
        self._names = Namer(set(self.protos), "_")
        self._added: list[onnx.NodeProto] = []
        self._replaced: dict[str, list[onnx.NodeProto]] = {}
        # For a cure to keep what several layers share.
        self.shared: dict[Any, Any] = {}

    @cached_property
    def results(self) -> set[str]:
        """The outputs of the model and of its bodies."""
        return {value.name for scope in graphs(self.proto.graph) for value in scope.output}

    def constant(self, value: Any) -> str:
        tensor = numpy_helper.from_array(np.asarray(value), self._tensors.new("fixed_constant"))
        self.proto.graph.initializer.append(tensor)
        self._stored[tensor.name] = self.proto.graph.initializer[-1]
        return str(tensor.name)

    def add(
        self, op: str, *inputs: Any, domain: str = "", outputs: int = 1, **attributes: Any
    ) -> Any:
        """An input is a name or a value. Returns the output's name, or a list of them."""
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        made = [self._tensors.new(f"fixed_{op}") for _ in range(outputs)]
        self._added.append(helper.make_node(op, names, made, domain=domain, **attributes))
        self._makers |= dict.fromkeys(made, self._added[-1])
        if domain and domain not in {each.domain for each in self.proto.opset_import}:
            self.proto.opset_import.add(domain=domain, version=1)
        return made if outputs > 1 else made[0]

    def add_in_opset(self, op: str, x: str, **numbers: list[int]) -> str:
        """For an operator whose lists of numbers were attributes once, and are inputs now."""
        if self.opset < _INPUTS_FROM[op]:
            return str(self.add(op, x, **numbers))  # type: ignore[arg-type]
        return str(self.add(op, x, *(np.array(each, np.int64) for each in numbers.values())))

    def add_like(self, node: Node, *inputs: Any, op: str = "", **changes: Any) -> str:
        """A node with this one's attributes. An attribute that is changed to None is left out."""
        made: str = self.add(
            op or node.op, *inputs, domain="" if op else self.protos[node.name].domain
        )
        self._added[-1].attribute.extend(
            [each for each in self.protos[node.name].attribute if each.name not in changes]
            + [helper.make_attribute(k, v) for k, v in changes.items() if v is not None]
        )
        return made

    def value(self, name: str) -> Any:
        """Of a tensor that is computed from constants alone."""
        if name in self.graph.replaceable:
            raise InputError(f"it would freeze {name}, which a caller can set through an input")
        if name in self._stored:
            return numpy_helper.to_array(self._stored[name])
        import onnxruntime as ort

        nodes, stored, waiting = {}, {}, [name]
        while waiting:
            if (each := waiting.pop()) in self._stored:
                stored[each] = self._stored[each]
            elif each and (node := self._makers[each]).output[0] not in nodes:
                nodes[node.output[0]] = node
                waiting += node.input
        output = helper.make_empty_tensor_value_info(name)
        graph = helper.make_graph(list(nodes.values()), "", [], [output], list(stored.values()))
        model = onnx.ModelProto(
            graph=graph, ir_version=self.proto.ir_version, opset_import=self.proto.opset_import
        )
        level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        return open_session(model, graph_optimization_level=level, intra_op_num_threads=1).run(
            None, {}
        )[0]

    def take(self, node: Node, result: str, output: str, main: str = "") -> list[onnx.NodeProto]:
        """The nodes that were added, named after the layer, with `result` renamed to `output`."""
        if not self._added or self._added[-1].output[0] != result:
            self.add("Identity", result)
        added, self._added = self._added, []
        added[-1].output[0] = output
        chief = next((each for each in added if each.op_type == main), None)
        for each in added:
            each.name = (
                node.name if each is chief else self._names.new(f"{node.name}_{each.op_type}")
            )
            each.metadata_props.extend(self.protos[node.name].metadata_props)
        return added

    def replace(self, node: Node, result: str, main: str = "", named: Node | None = None) -> None:
        """The new node of the type `main` gets the name of the layer, or of `named`."""
        self._replaced[node.name] = self.take(named or node, result, node.outputs[0], main)

    def hand_over(self, node: Node, made: str) -> None:
        """Drop a layer, as an output of a node that was just added stands in for its result."""
        outputs = self._makers[made].output
        outputs[list(outputs).index(made)] = node.outputs[0]
        self._replaced[node.name] = []

    def store(self, node: Node, value: Any) -> None:
        """Put a constant in the layer's place."""
        self.proto.graph.initializer.append(numpy_helper.from_array(value, node.outputs[0]))
        self._replaced[node.name] = []

    def session(self, outputs: list[str] | None = None) -> Any:
        """Of the model with what has been replaced so far, and with these outputs for its own."""
        copy = onnx.ModelProto()
        copy.CopyFrom(self.proto)
        if outputs is not None:
            del copy.graph.output[:]
            copy.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
            copy.graph.node.extend(self._added)
            self._added = []
        self._rebuild(copy)
        files = save_whole(copy, self.bench.folder / "trial.onnx")
        del copy
        try:
            return open_session(files[-1])
        finally:
            for file in files:
                file.unlink()

    def finished(self) -> onnx.ModelProto:
        self._rebuild(self.proto)
        return self.proto

    def _rebuild(self, proto: onnx.ModelProto) -> None:
        """Put the new nodes in, and drop whatever nothing reads any more."""
        used: set[str] = {value.name for value in proto.graph.input}

        def kept(scope: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
            for old in reversed(scope.node):
                for node in reversed(self._replaced.get(old.name, [old])):
                    if used.intersection(filter(None, node.output)):
                        used.update(node.input)
                        for _, body in bodies(node):
                            visit(body)
                        yield node

        def visit(scope: onnx.GraphProto) -> None:
            used.update(value.name for value in scope.output)
            nodes = list(kept(scope))[::-1]
            del scope.node[:]
            scope.node.extend(nodes)
            for values in (scope.initializer, scope.value_info):
                for index in reversed(range(len(values))):
                    if values[index].name not in used:
                        del values[index]

        visit(proto.graph)
