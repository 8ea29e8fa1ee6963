"""The data from which the page's scripts draw a case's table of kernels and its graph."""

from typing import Any

from msgspec import to_builtins

from onnxprof.profiler.comparison import changes_between, inserted_name, real_changes
from onnxprof.profiler.roofline import peak_for
from onnxprof.profiler.tables import Tables
from onnxprof.report.graph_tree import graph_tree
from onnxprof.report.icicle import IcicleBox, module_name, small_kernel_modules
from onnxprof.results.columns import KERNELS, REAL, SETTINGS
from onnxprof.results.recording import compared_pairs

# The page gets the columns of kernels.csv, except for these.
_NOT_IN_PAGE = ("case", "bytes", "pattern", "input_shapes", "output_shapes", *SETTINGS)


def kernel_data(tables: Tables, index: int, modules: IcicleBox | None) -> dict[str, Any]:
    measurement = tables.measurements[index]
    if index not in tables.kernels_of:
        return {"kernels": {}, "folded": []}
    peak = peak_for(tables.recording.peaks, measurement)
    tree = graph_tree(measurement.kernels, tables.kernels_of[index]["share"].tolist())
    return {
        "kernels": _columns(tables, index, modules),
        "folded": list(dict(measurement.folded)),
        "tree": tree.as_json(),
        "inputs": {feed.name: [feed.dtype, feed.shape] for feed in measurement.inputs},
        "peak": to_builtins(peak),
    }


def _columns(tables: Tables, index: int, modules: IcicleBox | None) -> dict[str, list[Any]]:
    frame, kernels = tables.kernels_of[index], tables.measurements[index].kernels
    columns: dict[str, list[Any]] = {}
    for name, kind in KERNELS.items():
        if kind == REAL:
            columns[name] = [None if v != v else float(f"{v:.7g}") for v in frame[name].tolist()]
        elif name not in _NOT_IN_PAGE:
            columns[name] = frame[name].astype(object).where(frame[name].notna(), None).tolist()
    columns["module"] = list(map(module_name, kernels))
    for name in ("weights", "inputs", "outputs", "reads", "writes"):
        columns[name] = [getattr(kernel, name) for kernel in kernels]
    small_in = small_kernel_modules(modules) if modules else {}
    columns["small_in"] = list(map(small_in.get, frame.index))
    return columns | _changes(tables, index)


def _changes(tables: Tables, index: int) -> dict[str, list[float]]:
    """Return the column `change_ms` for a side of a comparison: B's time less A's, or 0 if noise.

    Where several kernels compute the same layers, the slowest is given their whole change.
    """
    pair = next((pair for pair in compared_pairs(tables.recording) if index in pair), None)
    if not pair or (changes := changes_between(tables, *pair)).empty:
        return {}
    kernels, times_ms = tables.measurements[index].kernels, tables.kernels_of[index]["time_ms"]
    slowest_last = times_ms.sort_values().index
    place_of = {name: place for place in slowest_last for name in kernels[place].layers}
    change_ms = [0.0] * len(kernels)
    real = real_changes(changes[changes["level"] == "layer"]).to_dict("records")
    for row in real:
        if places := [place_of[name] for name in row["members"] if name in place_of]:
            change_ms[max(places, key=times_ms.__getitem__)] = row["change_ms"]
    # Inserted kernels are compared by type, so one's change is known only if one side has none.
    other, sign = ("a", 1) if index == pair[1] else ("b", -1)
    only_here = {row["name"] for row in real if not row[f"{other}_op_types"]}
    for place, kernel in enumerate(kernels):
        if kernel.origin == "inserted" and inserted_name(kernel.op_type) in only_here:
            change_ms[place] = sign * float(times_ms[place])
    return {"change_ms": change_ms}
