"""The README's commands for a model and a program, and what they must leave behind."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests import graphs

ROOT = Path(__file__).parents[2]
PROFILE, RUN = "onnxprof model.onnx", "onnxprof run -- python app.py"
TUNE = "onnxprof tune --max-drop 1% --out faster -- python app.py"
BEST = "python faster/best.py app.py"
APP = """
import numpy as np, onnxruntime as ort
options = ort.SessionOptions()
options.intra_op_num_threads = 1
session = ort.InferenceSession("model.onnx", options, ["CPUExecutionProvider"])
for seed in range(40):
    x = np.random.default_rng(seed).random((1, 8, 48, 48), "f")
    print(f"{session.run(None, {'x': x})[0].mean():.2f}")
"""
TOOLS = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}


def write_program(folder):
    net = graphs.Net()
    net.add("MaxPool", net.input("x", [1, 8, 48, 48]), kernel_shape=[15, 15], name="pool")
    graphs.save(net.model(), folder / "model.onnx")
    (folder / "app.py").write_text(APP)


def succeeding(*command, **options):
    done = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        errors="replace",
        timeout=900,
        **options,
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stdout


def saved(folder, pattern):
    (path,) = folder.glob(f"{pattern}/profile.json")
    assert path.with_name("report.html").is_file()
    return json.loads(path.read_text(encoding="utf-8"))


def try_readme(folder, shell):
    """Run the README's commands with few calls and one fix. `shell` runs a line in the folder."""
    lines = (ROOT / "README.md").read_text(encoding="utf-8").splitlines()
    assert {PROFILE, RUN, TUNE, BEST} <= set(lines)
    write_program(folder)
    assert "MaxPool" in shell(f"{PROFILE} --runs 2")
    printed = shell(RUN.replace(" -- ", " --runs 2 -- "))
    assert "onnxprof tune --max-drop 1% -- python app.py" in printed
    assert saved(folder, "reports/run-*")["program"]["uses"][0]["calls"] == 40
    shell(TUNE.replace(" -- ", " --runs 2 --fix pool_by_axis -- "))
    assert saved(folder, "faster")["searches"][0]["log"]
    assert shell(BEST).split() == shell("python app.py").split() != []
    return saved(folder, f"reports/{folder.name}-*")
