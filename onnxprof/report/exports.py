"""Files for other tools: a trace for Perfetto, and an annotated model for Netron."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from onnxprof.bench.number_format import number, percent
from onnxprof.graph.file import graphs
from onnxprof.graph.model import load_whole, open_model, save_whole
from onnxprof.profiler.tables import Tables, title
from onnxprof.report.data import records
from onnxprof.report.folder import EXPORTS


def perfetto_trace(tables: Tables) -> str:
    """One typical call of each case: its kernels end to end, at their corrected times."""
    events: list[dict[str, Any]] = []
    for index in tables.timed:
        track = {"pid": index + 1, "tid": 1}
        events.append(
            {"ph": "M", "name": "process_name", **track, "args": {"name": tables.ids[index]}}
        )
        kernels = tables.kernels_of[index]
        shown = records(kernels[["kernel", "layers", "pattern", "module", "calls", "gflops_per_s"]])
        start_ns = 0
        kernel: Any
        for kernel, arguments in zip(kernels.itertuples(), shown, strict=True):
            # Whole nanoseconds: Perfetto drops a slice that rounding makes overlap the last one.
            length_ns = round(kernel.time_ms * 1e6)
            event = {"ph": "X", "name": title(kernel), "cat": kernel.op_type, **track}
            events.append(event | {"ts": start_ns / 1e3, "dur": length_ns / 1e3, "args": arguments})
            start_ns += length_ns + 1
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})


def write_annotated(tables: Tables, source: Path, name: str, scratch: Path) -> list[Path]:
    """A copy of the model in which each layer's description holds its time in every case."""
    notes: dict[str, dict[str, str]] = defaultdict(dict)
    for index in (i for i, case in tables.timed.items() if case.model == name):
        kernels_by_layer: dict[str, list[Any]] = defaultdict(list)
        kernel: Any
        for kernel in tables.kernels_of[index].itertuples():
            for layer in kernel.layers[1:]:
                notes[layer][tables.labels[index]] = f"fused into {title(kernel)}"
            kernels_by_layer[title(kernel)] += [kernel] if kernel.layers else []
        for layer, kernels in kernels_by_layer.items():
            time_ms, share = (
                sum(getattr(k, name) for k in kernels) for name in ("time_ms", "share")
            )
            if kernels:
                notes[layer][tables.labels[index]] = f"{number(time_ms)} ms ({percent(share)})"
        for layer, _ in tables.measurements[index].folded:
            notes[layer][tables.labels[index]] = "did not run"
    model = open_model(source, name, scratch)
    names = {node.key: node.name for node in model.graph.nodes}
    proto = load_whole(model)
    for node in (node for graph in graphs(proto.graph) for node in graph.node):
        node.name = names.get(node.name, node.name)
        if times := notes.get(node.name):
            node.doc_string = "\n".join(f"{label}: {text}" for label, text in times.items())
            for label, text in times.items():
                node.metadata_props.add(key=f"onnxprof {label}", value=text)
    return save_whole(proto, scratch / EXPORTS["netron"])
