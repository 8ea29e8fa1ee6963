"""Writes a result's tables, its report, and its exports for other viewers."""

import json
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from onnxprof.bench.number_format import number, percent
from onnxprof.errors import InputError
from onnxprof.graph.file import graphs
from onnxprof.graph.model import load_whole, open_model, save_whole
from onnxprof.inputs.sources.zoo import sha256
from onnxprof.profiler.tables import Tables, title
from onnxprof.report import data, page
from onnxprof.report.command_run import is_scratch
from onnxprof.report.folder import EXPORTS, Folder
from onnxprof.report.view import View
from onnxprof.text import some


def write_views(
    view: View, folder: Folder, formats: Iterable[str], model: Path | None = None
) -> Path:
    """Write a result's report, tables, models and exports, and return the report's path.

    The folder is unlocked afterwards. `profile.json` is not written here.
    """
    try:
        # These come first, since they alone cannot be drawn again from the recording.
        _save_files(view, folder)
        view.place_in(folder.path)
        for name, frame in view.frames.items():
            folder.write(f"{name}.csv", data.csv_text(frame(view.tables)))
        best = view.deliverable()
        if best.data:
            folder.write("best.json", json.dumps(best.data, indent=2))
        if best.module:
            folder.write("best.py", best.module)
        report = folder.write("report.html", page.report_html(view))
        if "perfetto" in formats:
            folder.write(EXPORTS["perfetto"], _perfetto_trace(view.tables))
        if "model-explorer" in formats:
            folder.write(EXPORTS["model-explorer"], _model_explorer_data(view))
        if "netron" in formats:
            _annotate(view, folder, model)
        return report
    finally:
        folder.release()


def _save_files(view: View, folder: Folder) -> None:
    """Copy a result's files, such as best.onnx, into its folder.

    If that fails, temporary files are moved to a folder that is kept, and the error names it.
    """
    try:
        for file in view.files:
            folder.write(file.name, file)
    except OSError as error:
        if not all(map(is_scratch, view.files)):
            raise
        kept = Path(tempfile.mkdtemp(prefix="kept-by-onnxprof-"))
        view.files = [Path(shutil.move(file, kept / file.name)) for file in view.files]
        with suppress(OSError):
            if module := view.deliverable().module:
                (kept / "best.py").write_text(module, encoding="utf-8")
        names = some((file.name for file in sorted(kept.iterdir())), 4)
        raise OSError(
            error.errno, f"{error.strerror}. Instead, {kept} holds {names}", error.filename
        ) from error


def _annotate(view: View, folder: Folder, model: Path | None) -> None:
    """Write a copy of the ONNX file `model` with each node's timings in it, for Netron.

    Without `model`, the first model that was measured is used.
    """
    sources = view.recording.sources
    path = model or Path(sources[0].file).expanduser()
    hashes = ("", sha256(path)) if path.is_file() else ()
    source = next((source for source in sources if source.sha256 in hashes), None)
    if source is None:
        raise InputError(
            f"Annotating needs the ONNX file that was measured, and {path} is not it. "
            "Name it with onnxprof report FOLDER --export netron --model FILE."
        )
    with tempfile.TemporaryDirectory() as scratch:
        for file in _write_annotated(view.tables, path, source.name, Path(scratch)):
            folder.write(file.name, file)


def _perfetto_trace(tables: Tables) -> str:
    """Return a trace of one typical call for each case, with its kernels laid end to end."""
    events: list[dict[str, Any]] = []
    for index in tables.timed:
        track = {"pid": index + 1, "tid": 1}
        name = {"name": tables.ids[index]}
        events.append({"ph": "M", "name": "process_name", **track, "args": name})
        kernels = tables.kernels_of[index]
        shown = data.records(kernels["kernel layers pattern module calls gflops_per_s".split()])
        start_ns = 0
        kernel: Any
        for kernel, arguments in zip(kernels.itertuples(), shown, strict=True):
            # Whole nanoseconds: Perfetto drops a slice that rounding makes overlap the last one.
            length_ns = round(kernel.time_ms * 1e6)
            event = {"ph": "X", "name": title(kernel), "cat": kernel.op_type, **track}
            events.append(event | {"ts": start_ns / 1e3, "dur": length_ns / 1e3, "args": arguments})
            start_ns += length_ns + 1
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})


def _model_explorer_data(view: View) -> str:
    """Return the times of the case on which the report opens, as Model Explorer's node data."""
    tables, index = view.tables, view.first_case()
    if index not in tables.timed:
        raise InputError("This result has no layer times, so there is nothing for Model Explorer.")
    times_ms = _layer_totals(tables.kernels_of[index])["time_ms"]
    return json.dumps(
        {
            "name": f"ms ({tables.labels[index]})",
            "results": {layer: {"value": round(ms, 4)} for layer, ms in times_ms.items()},
            "gradient": [{"stop": 0, "bgColor": "#ffffff"}, {"stop": 1, "bgColor": "#ff9d3c"}],
        }
    )


def _layer_totals(kernels: pd.DataFrame) -> pd.DataFrame:
    """Add kernels up by their main layer. Inserted ones have none, and so are left out."""
    return kernels.groupby(kernels["layers"].str[0])[["time_ms", "share"]].sum(min_count=1)


def _write_annotated(tables: Tables, source: Path, name: str, scratch: Path) -> list[Path]:
    """Write a copy of the model in which each node's description gives its time in each case."""
    notes: dict[str, dict[str, str]] = defaultdict(dict)
    for index in (i for i, case in tables.timed.items() if case.model == name):
        label, kernels = tables.labels[index], tables.kernels_of[index]
        for layers in kernels["layers"]:
            for layer in layers[1:]:
                notes[layer][label] = f"fused into {layers[0]}"
        for layer, time_ms, share in _layer_totals(kernels).itertuples():
            notes[layer][label] = f"{number(time_ms)} ms ({percent(share)})"
        for layer, _ in tables.measurements[index].folded:
            notes[layer][label] = "did not run"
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
