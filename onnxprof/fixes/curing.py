"""The two jobs that run in a child process: curing a copy, and finding the layers that err."""

import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxprof.fixes.catalogue import FIXES
from onnxprof.fixes.editing import Bench, Editor
from onnxprof.measure.outputs import agreement
from onnxprof.measure.worker.arrays import load_arrays, storable
from onnxprof.model.graph import Node
from onnxprof.model.model import read_whole, save_whole
from onnxprof.prepare.samples import evenly

CURED, ERRORS = "cured.onnx", "errors.json"
SWITCHES = "onnxprof_lowered"
MOST_SAMPLES = 16


def _opened(
    source: dict[str, Any], layers: list[str], bench: dict[str, Any]
) -> tuple[Editor, list[Node]]:
    editor = Editor(read_whole(**source), Bench(Path(bench.pop("folder")), **bench))
    by_name = {node.name: node for node in editor.graph.nodes}
    return editor, [by_name[name] for name in layers]


def cure(key: str, **job: Any) -> None:
    editor, nodes = _opened(**job)
    change = FIXES[key].cure
    assert change
    change(editor, nodes)
    save_whole(editor.finished(), editor.bench.folder / CURED)


def find_errors(key: str, seconds: float, **job: Any) -> None:
    """Saves the output error that each layer causes when it alone is lowered.

    Every layer is put in an If beside its lowered form, so that one session can try them all.
    """
    editor, nodes = _opened(**job)
    imitate = FIXES[key].imitate
    assert imitate
    # A first, unused imitation does any calibrating while the model is still as it was.
    editor.take(nodes[0], imitate(editor, nodes[0]), "unused")
    for index, node in enumerate(nodes):
        branches = {}
        for name, build in (("then", imitate), ("else", lambda e, n: e.add_like(n, *n.inputs))):
            output = helper.make_empty_tensor_value_info(f"{SWITCHES}_{name}_{index}")
            body = editor.take(node, build(editor, node), output.name)
            branches[f"{name}_branch"] = helper.make_graph(body, name, [], [output])
        switch = editor.add("Gather", SWITCHES, np.int64(index))
        editor.replace(node, editor.add("If", switch, **branches))  # type: ignore[arg-type]
    switches = helper.make_tensor_value_info(SWITCHES, onnx.TensorProto.BOOL, [len(nodes)])
    editor.proto.graph.input.append(switches)
    session, squares, count = editor.session(), np.zeros(len(nodes)), 0
    names, deadline = [each.name for each in session.get_outputs()], time.monotonic() + seconds
    for file in evenly(editor.bench.samples, MOST_SAMPLES):
        feed = load_arrays(Path(file))
        runs = (
            dict(zip(names, map(storable, session.run(None, feed | {SWITCHES: row})), strict=True))
            for row in np.eye(len(nodes) + 1, len(nodes), -1, bool)
        )
        expected = next(runs)
        found = (agreement([(actual, expected)]) for actual in runs)
        squares, count = (
            squares + [min(each.error, 1) ** 2 if each else 1 for each in found],
            count + 1,
        )
        if time.monotonic() > deadline:
            break
    (editor.bench.folder / ERRORS).write_text(json.dumps(np.sqrt(squares / count).tolist()))
