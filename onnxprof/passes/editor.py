"""Replaces layers of a model that is in memory. It runs the runtime, so it belongs in a child."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxprof.errors import InputError
from onnxprof.graph.file import bodies, graphs
from onnxprof.graph.graph import Node, read_graph, sort_nodes
from onnxprof.graph.model import drop_inputs, save_whole, without_weights
from onnxprof.graph.names import Namer
from onnxprof.graph.shapes import Type, sure_types
from onnxprof.runtime.devices.providers import CPU
from onnxprof.runtime.workers.script.arrays import load_arrays

MICROSOFT = "com.microsoft"
# The opset from which each of these takes its axes or its pads as an input, not as an attribute.
_INPUTS_FROM = {"Slice": 10, "Pad": 11, "Unsqueeze": 13, "Squeeze": 13, "ReduceSum": 13}
_OTHER_REDUCTIONS_FROM = 18


@dataclass(frozen=True)
class PassContext:
    """What a fix may need besides the model."""

    folder: Path = Path()
    instruction_sets: list[str] = field(default_factory=list)
    # The `.npz` files of the inputs to calibrate on.
    samples: list[str] = field(default_factory=list)
    types: dict[str, Type] = field(default_factory=dict)
    excluded: list[str] = field(default_factory=list)
    int8_recipe: str = "auto"
    on_cpu: bool = True
    # The inputs that the user's calls set.
    fed: list[str] = field(default_factory=list)
    # A folder that all fixes of one model on the same samples share.
    cache: str = ""
    # The `.npz` file of one usual call.
    call: str = ""
    # The inputs that are the same in every call, and the outputs that no call asks for.
    steady: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    shapes_vary: bool = False
    sure_types: dict[str, Type] = field(default_factory=dict)


def open_session(
    model: onnx.ModelProto | Path,
    disabled: Sequence[str] = (),
    entries: Mapping[str, str] | None = None,
    **settings: Any,
) -> Any:
    """On the CPU. `disabled` names graph optimisers, and the rest are session options."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    for name, value in ({"log_severity_level": 3} | settings).items():
        setattr(options, name, value)
    for key, text in (entries or {}).items():
        options.add_session_config_entry(key, text)
    source = str(model) if isinstance(model, Path) else model.SerializeToString()
    return ort.InferenceSession(
        source, options, [CPU.full_name], disabled_optimizers=list(disabled)
    )


class Editor:
    """`add` makes nodes, and `replace` puts those that it has just made in a layer's place.

    `graph` describes the model as it was given. Its tensor names must be unique across bodies.
    """

    def __init__(self, proto: onnx.ModelProto, context: PassContext) -> None:
        self.context = context
        self.open(proto)

    def open(self, proto: onnx.ModelProto) -> None:
        """Start again, from this model."""
        if proto.ir_version < 4:
            drop_inputs(proto, {tensor.name for tensor in proto.graph.initializer})
        sort_nodes(proto.graph)
        self.proto, self.graph = proto, read_graph(proto)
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
        # For a fix to keep what several layers share.
        self.shared: dict[Any, Any] = {}

    def forget_unsure_sizes(self) -> None:
        """The runtime folds a new Shape node to the exporter's sizes, even if those are stale."""
        for value in self.proto.graph.value_info:
            sure = self.context.sure_types.get(value.name, ("", None))[1]
            for dim, size in zip(value.type.tensor_type.shape.dim, sure or (), strict=False):
                if size < 0:
                    dim.ClearField("dim_value")

    def reopen(self) -> None:
        """Go on from the model as it has been changed, with the types of its new tensors."""
        self.open(self.finished())
        self.context.sure_types.update(sure_types(without_weights(self.proto)))

    @property
    def results(self) -> set[str]:
        """The outputs of the model and of its bodies."""
        return {value.name for scope in graphs(self.proto.graph) for value in scope.output}

    def new_name(self, stem: str) -> str:
        return self._tensors.new(f"fixed_{stem}")

    def constant(self, value: Any) -> str:
        tensor = numpy_helper.from_array(np.asarray(value), self.new_name("constant"))
        self.proto.graph.initializer.append(tensor)
        self._stored[tensor.name] = self.proto.graph.initializer[-1]
        return str(tensor.name)

    def add(
        self, op: str, *inputs: Any, domain: str = "", outputs: Any = 1, **attributes: Any
    ) -> Any:
        """An input is a name or a value, and `outputs` is their number or their names.

        Returns the output's name, or a list of them.
        """
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        made = [self.new_name(op) for _ in range(outputs)] if isinstance(outputs, int) else outputs
        self._added.append(helper.make_node(op, names, made, domain=domain, **attributes))
        self._makers |= dict.fromkeys(made, self._added[-1])
        if domain and domain not in {each.domain for each in self.proto.opset_import}:
            self.proto.opset_import.add(domain=domain, version=1)
        return made[0] if outputs == 1 else made

    def add_in_opset(self, op: str, x: str, **attributes: Any) -> str:
        """For an operator whose lists of numbers were attributes once, and are inputs now."""
        if self.opset < _INPUTS_FROM.get(op, _OTHER_REDUCTIONS_FROM):
            return str(self.add(op, x, **attributes))
        lists = [name for name, value in attributes.items() if isinstance(value, list)]
        inputs = [np.array(attributes.pop(name), np.int64) for name in lists]
        return str(self.add(op, x, *inputs, **attributes))

    def add_like(
        self, node: Node, *inputs: Any, op: str = "", outputs: Any = 1, **changes: Any
    ) -> Any:
        """A node with this one's attributes. An attribute that is changed to None is left out."""
        made = self.add(
            op or node.op,
            *inputs,
            domain="" if op else self.protos[node.name].domain,
            outputs=outputs,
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
        return self.stored_value(name)

    def stored_value(self, name: str) -> Any:
        """The same, even if a caller could set it."""
        if name in self._stored:
            return numpy_helper.to_array(self._stored[name])
        if (maker := self._makers[name]).op_type == "Constant" and maker.attribute[0].t.data_type:
            return numpy_helper.to_array(maker.attribute[0].t)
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
        chief = next((each for each in added if each.op_type in main.split()), None)
        for each in added:
            each.name = (
                node.name if each is chief else self._names.new(f"{node.name}_{each.op_type}")
            )
            each.metadata_props.extend(self.protos[node.name].metadata_props)
        return added

    def adopt(self, nodes: Iterable[onnx.NodeProto]) -> None:
        """Count nodes that were made elsewhere as added."""
        self._added += nodes

    def added(self, stem: str = "") -> list[onnx.NodeProto]:
        """Hands over the nodes that were added, with names that start with `stem`."""
        added, self._added = self._added, []
        for each in added:
            each.name = each.name or self._names.new(f"{stem}_{each.op_type}")
        return added

    def replace(self, node: Node, result: str, main: str = "", named: Node | None = None) -> None:
        """The new node of a type in `main` gets the name of the layer, or of `named`."""
        self._replaced[node.name] = self.take(named or node, result, node.outputs[0], main)

    def replace_each(self, node: Node, results: Sequence[str], main: str = "") -> None:
        """For a layer with several outputs, of which some may be unnamed."""
        pairs = [pair for pair in zip(results, node.outputs, strict=False) if pair[1]]
        for result, output in pairs[:-1]:
            self.add("Identity", result)
            self._added[-1].output[0] = output
        self._replaced[node.name] = self.take(node, *pairs[-1], main)

    def hand_over(self, node: Node, made: str) -> None:
        """Drop a layer, as an output of a node that was just added stands in for its result."""
        outputs = self._makers[made].output
        outputs[list(outputs).index(made)] = node.outputs[0]
        self._replaced[node.name] = []

    def replace_with_added(self, node: Node) -> None:
        """Some of the nodes that were added must have the layer's outputs as their own."""
        self._replaced[node.name] = self.added(node.name)

    def store(self, node: Node, value: Any) -> None:
        """Put a constant in the layer's place."""
        self.proto.graph.initializer.append(numpy_helper.from_array(value, node.outputs[0]))
        self._replaced[node.name] = []

    def session(self, outputs: list[str] | None = None, **settings: Any) -> Any:
        """Of the model with what has been replaced so far, and with these outputs for its own."""
        copy = onnx.ModelProto()
        copy.CopyFrom(self.proto)
        if outputs is not None:
            del copy.graph.output[:]
            copy.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
            copy.graph.node.extend(self._added)
            self._added = []
        self._rebuild(copy)
        files = save_whole(copy, self.context.folder / "trial.onnx")
        del copy
        try:
            return open_session(files[-1], **settings)
        finally:
            for file in files:
                file.unlink()

    def observe(self, names: Iterable[str]) -> dict[str, Any]:
        """The values that these tensors of the outermost graph have in a usual call."""
        import onnxruntime as ort

        feed = load_arrays(Path(self.context.call))
        if wanted := [name for name in dict.fromkeys(names) if name and name not in feed]:
            level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            session = self.session(wanted, graph_optimization_level=level)
            inputs = {value.name for value in self.proto.graph.input}
            results = session.run(None, {name: x for name, x in feed.items() if name in inputs})
            return feed | dict(zip(wanted, results, strict=True))
        return feed

    def run(self, layers: Sequence[Node], values: Mapping[str, Any]) -> dict[str, Any]:
        """The results of these layers alone. `values` has at least what they read from others."""
        made = [name for layer in layers for name in layer.outputs if name]
        read = {name for layer in layers for name in layer.inputs if name} - {*made}
        feed = {name: values[name] for name in read}
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), None)
            for name, x in feed.items()
        ]
        outputs = list(map(helper.make_empty_tensor_value_info, made))
        graph = helper.make_graph([self.protos[each.name] for each in layers], "", inputs, outputs)
        model = onnx.ModelProto(
            graph=graph, ir_version=self.proto.ir_version, opset_import=self.proto.opset_import
        )
        results = open_session(model, intra_op_num_threads=1).run(None, feed) if made else []
        return dict(zip(made, results, strict=True))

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
