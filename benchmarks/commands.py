"""How long every command and Python function takes on a tiny, a typical and a large model."""

import sys
import tempfile
import time

import numpy as np
import onnx
from harness import COMMAND, SCRATCH, check, exported, run, watched

import onnxprof
from onnxprof.graph.builder import GraphBuilder

# Ten calls after a first one, as a user would time them. It is also the program for `run`.
BARE_SCRIPT = """
import sys, numpy as np, onnxruntime as ort
session = ort.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
(given,) = session.get_inputs()
for _ in range(11):
    session.run(None, {given.name: np.random.rand(1, *given.shape[1:]).astype("f")})
"""


def _tiny():
    builder = GraphBuilder()
    x = builder.input(np.ones((1, 64), "f"))
    for _ in range(3):
        x = builder.node("Relu", builder.node("MatMul", x, builder.constant(np.eye(64), "f")))
    onnx.save(builder.model({x: np.float32}), path := SCRATCH / "tiny.onnx")
    return path


MODELS = {
    "tiny": _tiny,
    "typical": lambda: exported("regnet_y_1_6gf"),
    "large": lambda: exported("vit_l_16"),
}


def _seconds(function, *arguments, **options):
    started = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - started


def _command(*words, out=None):
    folder = [] if words[0] == "doctor" else ["--out", out or tempfile.mkdtemp(dir=SCRATCH)]
    end = words.index("--") if "--" in words else len(words)
    status, text, seconds, _ = watched([*COMMAND, *words[:end], *folder, *words[end:]])
    if status not in (0, 1):
        raise RuntimeError(text)
    return seconds


def _show(name, seconds):
    print(
        f"       {name}:", ", ".join(f"{what} {s:.1f} s" for what, s in seconds.items()), flush=True
    )


def command_line():
    for name, make in MODELS.items():
        bare, saved = [sys.executable, "-c", BARE_SCRIPT, model := make()], SCRATCH / name / "first"
        bare_s, profile_s = watched(bare)[2], _command(model, out=saved)
        figure = f"{profile_s:.1f} s against {bare_s:.1f} s"
        check(f"{name}: a profile within twice the script's time", figure, profile_s <= 2 * bare_s)
        seconds = {
            "run": _command("run", "--", *bare),
            "report": _command("report", saved),
            "history": _command("history", saved.parent),
            "compare": _command("compare", model, "--threads", 1, 2),
            "ops": _command("ops", model),
            "tune --budget 30": _command("tune", model, "--budget", 30),
        }
        _show(name, seconds)
    _show("no model", {"doctor": _command("doctor")})


def python():
    for name, make in MODELS.items():
        model, saved = make(), SCRATCH / f"{name}-python" / "first"
        seconds = {
            "profile": _seconds(onnxprof.profile, model, out=saved),
            "load": _seconds(lambda saved=saved: repr(onnxprof.load(saved))),
            "history": _seconds(onnxprof.history, saved.parent),
            "compare": _seconds(onnxprof.compare, model, threads=[1, 2]),
            "benchmark_ops": _seconds(onnxprof.benchmark_ops, model),
            "tune, budget 30": _seconds(onnxprof.tune, model, budget=30),
        }
        _show(name, seconds)


if __name__ == "__main__":
    run([command_line, python])
