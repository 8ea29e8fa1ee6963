"""A Windows Python under Wine, in an environment with the slim distribution."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from onnxprof.tuner.program.export import HEADING, best_module
from tests.running import alive, need, wait_for
from tests.systems.readme import ROOT, TOOLS, saved, succeeding, try_readme, write_program


@pytest.fixture(scope="module")
def wine(tmp_path_factory):
    need(shutil.which("wine") and shutil.which("micromamba"), "wine and micromamba")
    folder = tmp_path_factory.mktemp("wine")
    succeeding(ROOT / "tests/emulators/wine.sh", folder, ROOT, env=os.environ | TOOLS)
    return folder


@pytest.fixture
def work(wine):
    return Path(tempfile.mkdtemp(dir=wine / "work"))


@pytest.fixture
def pasted(wine, work):
    """Gives a line to cmd.exe as if it were typed, and returns what that printed."""

    def pasted(line):
        typed = f"{line}\r\nexit\r\n"
        printed = succeeding(wine / "win", "cmd", "/q", input=typed, cwd=work)
        assert "error:" not in printed
        return re.sub(r"(?m)^T:[^>]*>|^Microsoft Windows.*", "", printed)

    return pasted


def test_the_readmes_commands_work_in_cmd(work, pasted):
    profile = try_readme(work, pasted)
    assert "does not report when other programs disturb a call" in " ".join(profile["notes"])
    kernels = profile["measurements"][0]["kernels"]
    assert [kernel["layers"] for kernel in kernels if kernel["op_type"] == "MaxPool"] == [["pool"]]


@pytest.mark.slow
def test_the_printed_command_runs_a_program_with_its_winner(work, pasted):
    write_program(work)
    app = (work / "app.py").rename(work / "my app & more.py")
    pasted(f'onnxprof tune --fix pool_by_axis --runs 2 --out "my best" -- python "{app.name}"')
    app.write_text(app.read_text() + "print(session._swapped[0])")
    assert "best.onnx" in pasted(saved(work, "my best")["proof"]["launch"])


LAUNCHED = """
import sys
sys.argv[1:] and sys.exit(int(input()))
print("started", flush=True)
input()
"""


def test_best_py_passes_on_the_input_and_the_status_and_takes_its_program_with_it(wine, work):
    (work / "best.py").write_text(best_module(HEADING, [], (), work), encoding="utf-8")
    (work / "my app.py").write_text(LAUNCHED)
    command = [wine / "python", "best.py", "my app.py"]
    options = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE) | {"cwd": work, "text": True}
    assert subprocess.run([*command, "read"], input="7\n", **options).returncode == 7
    with subprocess.Popen(command, stdin=subprocess.PIPE, **options) as launcher:
        assert launcher.stdout.readline().strip() == "started"
        everything = psutil.process_iter(["cmdline", "cwd"])
        here = [process for process in everything if process.info["cwd"] == str(work)]
        for process in here:
            if "best.py" in process.info["cmdline"]:
                process.kill()
        wait_for(lambda: not any(map(alive, here)), "the program to end")


PAUSING = """
import os, sys, time
from onnxprof import system
from onnxprof.runtime.workers.process import Interpreter, WorkerProcess
system.time = None
worker = WorkerProcess(Interpreter())
for _ in range(3):
    worker.ask("ready")
print("asked", flush=True)
input()
os._exit(1)
"""


def test_workers_are_paused_and_not_waited_for_and_end_with_their_parent(wine, work):
    (work / "pausing.py").write_text(PAUSING)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [wine / "python", "pausing.py"], cwd=work, text=True, **streams
    ) as parent:
        assert parent.stdout.readline().strip() == "asked"
        everything = psutil.process_iter(["cmdline", "cwd"])
        here = [process for process in everything if process.info["cwd"] == str(work)]
        workers = [
            process for process in here if "__main__.py" in " ".join(process.info["cmdline"])
        ]
        parent.communicate("\n")
    assert workers
    wait_for(lambda: not any(map(alive, workers)), "the worker to end")
