"""The stacks that the recorder samples, and what is made of them."""

import itertools
import subprocess
import sys
import time
from pathlib import Path

import onnx
import pandas as pd
import pytest

import onnxprof
from onnxprof.cli import main
from onnxprof.profiler.findings import diagnose, findings_table
from onnxprof.profiler.tables import Tables
from onnxprof.report.flame_graph import flame_graph
from onnxprof.report.result import wrap
from onnxprof.results.program import STANDARD, Function, Program, Stack
from onnxprof.results.recording import RunRecording
from onnxprof.results.storage import read_recording
from onnxprof.runtime.devices.machine import describe_machine
from onnxprof.runtime.recorder import counters, hooks
from tests import graphs
from tests.passes.fixing import layers
from tests.profiler.in_process import mapped
from tests.running import FIXTURES, text_of
from tests.runtime.injection import inject_latency, model_bytes, skip_peaks
from tests.runtime.programs import program, recorded


@pytest.mark.e2e
def test_functions_imports_and_models_are_told_apart():
    Path("dozy.py").write_text("import time\ntime.sleep(0.4)\n")
    graphs.save(graphs.mlp(width=512, rows=256), Path("wide.onnx"))
    words = program("""
import dozy, threading
def prepare():
    time.sleep(0.4)
def infer(session, end):
    while time.time() < end:
        session.run(None, {"x": np.ones((256, 512), "f")})
def idle():
    time.sleep(60)
threading.Thread(target=idle, daemon=True).start()
prepare(), infer(opened("wide.onnx"), time.time() + 0.5)
""")
    assert main(["run", "--runs", "3", "--out", "out", "--", *words]) == 0
    rows = pd.read_csv("out/functions.csv", index_col="function")
    assert list(rows) == ["file", "line", "self_ms", "total_ms"] and "idle" not in rows.index
    assert Path(rows["file"]["prepare"]).name == "app.py" and "import dozy" in rows.index
    line = Path("app.py").read_text().splitlines()[int(rows["line"]["prepare"]) - 1]
    assert line == "def prepare():" and "InferenceSession.run" not in rows.index
    part = flame_graph(onnxprof.load("out")._tables)
    for name in ("<module>", "infer", "wide", "first"):
        part = next(inner for inner in part.parts if inner.name == name)
    assert part.kernel is not None and part.text in Path("out/report.html").read_text()


@pytest.mark.e2e
def test_the_program_keeps_its_collector_its_files_and_its_switch_interval():
    recorded("""
import gc, threading
from unittest import mock
session, threads = opened(), set()
class Cycle:
    def __del__(self):
        threads.add(threading.get_ident())
end = time.time() + 0.6
with mock.patch("builtins.open") as mocked:
    while time.time() < end:
        cycle = Cycle()
        cycle.own = cycle
assert threads == {threading.get_ident()} and not mocked.called and threading.active_count() == 1
if hasattr(os, "fork"):
    os.fork() or os._exit(sys.getswitchinterval() < 0.004 or not gc.isenabled())
    assert os.wait()[1] == 0
sys.setswitchinterval(0.5), time.sleep(0.1)
assert sys.getswitchinterval() == 0.5
""")


FUNCTIONS = [
    Function("<module>", "app.py", 1, ""),
    Function("decode", "lib/boxes.py", 10, "detector"),
    Function("amax", "numpy/core.py", 5, "numpy"),
    Function("tiny", "app.py", 20, ""),
    Function("loads", "json.py", 1, STANDARD),
]


def findings(*stacks):
    wall_ms = sum(stack.ms for stack in stacks)
    whole = Program("", wall_ms, 0, 0, 0, 1, [], functions=FUNCTIONS, stacks=list(stacks))
    tables = Tables(RunRecording(program=whole, machines={"": describe_machine()}))
    return [(finding.cause, finding.affected_ms, finding.text) for finding in diagnose(tables)]


def test_time_is_charged_to_the_innermost_function_that_can_be_changed():
    call = Stack([0, 1], [3, 11], 4000, "call", "model")
    in_numpy, in_tiny = Stack([0, 1, 2], [3, 14, 6], 5000), Stack([0, 3, 4], [4, 21, 2], 400)
    first, second = findings(
        call, in_numpy, in_tiny, Stack([0], [4], 300), Stack([0], [1], 300, "import", "numpy")
    )
    assert first[:2] == ("python_function", 5000) and "in decode (lib/boxes.py)" in first[2]
    assert "50% of the program. Line 14 takes 100% of that, mostly in amax" in first[2]
    assert second[1] == 700 and "in <module>" in second[2]
    assert findings(call, Stack([0], [1], 900, "import", "torch"))[0][:2] == ("imports", 900)


def two_heads():
    net = graphs.Net()
    x = net.input("x", ["rows", 8])
    idle = net.dense(net.dense(x, 8, 512, "idle"), 512, 512)
    graphs.save(net.model(idle, read := net.add("Sin", x, name="read")), Path("heads.onnx"))
    return idle, read


@pytest.mark.e2e
def test_only_an_output_that_no_call_asks_for_is_unread():
    idle, read = two_heads()
    code = f"s = opened('heads.onnx')\nfor _ in range(999): s.run([{read!r}], feed())\n"
    assert recorded(code).sessions[0].stats.unread_outputs == [idle]
    for last in (f"s.run([{idle!r}], feed())", "s.run(None, feed())"):
        assert recorded(code + last).sessions[0].stats.unread_outputs == []


@pytest.mark.e2e
def test_a_winner_without_an_output_gives_way_when_that_is_asked_for(monkeypatch, no_report):
    inject_latency(monkeypatch, lambda config: 1 + model_bytes(config) / 1e5)
    idle, read = two_heads()
    words = program(f"""
s = opened("heads.onnx")
print([output.name for output in s.get_outputs()] == [{idle!r}, {read!r}])
for rows in range(1, 9):
    print(s.run([s.get_outputs()[1].name], feed(rows, rows))[0].max())
if sys.argv[1:]:
    os.chdir("out")
    print(s.run(None, feed())[0].shape)
""")
    result = onnxprof.tune(command=words, fix="unread_outputs", runs=2, out="out")
    assert "idle" not in layers(onnx.load(Path("out", result.best["models"][0]["file"])))
    plain, usual, more = (
        subprocess.run([sys.executable, *words], capture_output=True, text=True, check=True)
        for words in (
            ["app.py", "all"],
            ["out/best.py", "app.py"],
            ["out/best.py", "app.py", "all"],
        )
    )
    assert more.stdout == plain.stdout == usual.stdout + "(1, 512)\n" and usual.stderr == ""
    assert "asks for an output that its tuned version lacks" in more.stderr


@pytest.mark.e2e
@pytest.mark.parametrize(("varies", "named"), [(1, 1), (0, 0)])
def test_a_model_with_a_repeated_input_beside_one_without_is_named(varies, named, monkeypatch):
    # By the recorder's clock, every load and every call takes 100 s.
    clock = itertools.count(time.perf_counter(), 100).__next__
    for module in (hooks, counters):
        monkeypatch.setattr(module, "perf_counter", clock)
    skip_peaks(monkeypatch)
    graphs.save(graphs.mlp(width=16, rows=4), Path("wide.onnx"))
    _, app = program(f"""
        encoder, decoder = opened("wide.onnx"), opened()
        for click in range(40):
            encoder.run(None, {{"x": np.ones((4, 16), "f")}})
            decoder.run(None, feed(1, click * {varies}))
    """)
    with onnxprof.record(for_tuning=True) as recording:
        exec(Path(app).read_text(), {})
    causes = list(findings_table(recording.profile(runs=1)._tables)["cause"])
    assert causes.count("repeated_calls") == named


def test_imports_are_given_with_their_lines_their_laziness_and_their_compiling():
    at_top, lazy = (
        Stack([0], [2], 400, "import", "torch"),
        Stack([0, 3, 1], [9, 21, 12], 300, "import", "cv2"),
    )
    ((_, time_ms, text),) = findings(at_top, lazy, Stack([0], [2], 300, "compile", "torch"))
    assert time_ms == 1000 and "torch at app.py:2 (700 ms), cv2 at app.py:21 (300 ms)" in text
    assert "inside functions (cv2) take 300 ms" in text and "300 ms is spent compiling" in text
    assert not {"Lazy", "compiling"} & set(findings(at_top)[0][2].split())


def time_in(program, name):
    stacks = (stack for stack in program.stacks if stack.functions and not stack.work)
    return sum(x.ms for x in stacks if program.functions[x.functions[-1]].name == name)


@pytest.mark.e2e
def test_an_operator_is_not_charged_to_the_function_that_is_called_next():
    whole = recorded("""
def trivial():
    return 1
def work(x):
    for _ in range(12):
        x * x
        trivial()
opened(), work(7**300_000)
""").program
    assert time_in(whole, "trivial") < time_in(whole, "work") / 10


@pytest.mark.e2e
def test_an_import_is_followed_through_the_users_modules_and_compiling_is_seen():
    Path("own.py").write_text("\nimport pandas\n")
    whole = recorded("sys.pycache_prefix = os.path.abspath('none')\nimport own\nopened()").program
    stacks = [stack for stack in whole.stacks if stack.name == "pandas"]
    places = {(Path(whole.functions[x.functions[-1]].file).name, x.lines[-1]) for x in stacks}
    assert places == {("own.py", 2)} and {stack.work for stack in stacks} == {"import", "compile"}


def with_memory():
    net = graphs.Net()
    keys = net.dense(net.dense(net.input("memory", ["rows", 8]), 8, 512, "keys"), 512, 8)
    net.add("Mul", keys, net.input("x", [1, 8]))
    graphs.save(net.model(), Path("step.onnx"))


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("run", "held"), [("call // 50", ["memory"]), ("call", []), ("max(call, 40)", [])]
)
def test_an_input_that_stays_equal_over_a_run_of_calls_is_noted(run, held):
    with_memory()
    # The one buffer is filled again in place, so only its values can tell.
    code = f"""
s, memory = opened("step.onnx"), np.zeros((64, 8), "f")
for call in range(180):
    memory[-1, -1] = {run}
    s.run(None, {{"memory": memory, **feed(1, call)}})
"""
    assert recorded(code).sessions[0].stats.held_inputs == held


def test_the_work_on_a_held_input_is_a_finding():
    with_memory()
    first = mapped(onnx.load("step.onnx"), held_inputs=["memory"]).findings[0]
    assert first.startswith("The input memory mostly stays the same") and "computes keys, " in first


@pytest.mark.parametrize(("inside_ms", "stopped", "tunes"), [(120, 0, 0), (600, 0, 1), (120, 1, 1)])
def test_tuning_is_suggested_only_where_the_models_matter(inside_ms, stopped, tunes):
    recording = read_recording(FIXTURES / "format-4/run.json")
    program = recording.program
    program.wall_ms, program.inside_ms, program.stopped = 1000, inside_ms, bool(stopped)
    program.stacks = [Stack([], [], 1000 - inside_ms), Stack([], [], 9000, "import", "numpy")]
    text = text_of(wrap(recording))
    assert ("onnxprof tune" in text) == tunes and ("could save at most 12%" in text) != tunes
