"""The recorder neither changes a program nor misreports it."""

import os
import pty
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime as ort
import psutil
import pytest
from msgspec.structs import replace

import onnxprof
from onnxprof.cli import main
from onnxprof.profiler.program import kept_inputs
from onnxprof.profiler.program.events import elapsed_s
from onnxprof.profiler.program.launcher import run_program
from onnxprof.profiler.program.sessions import read_recorded
from onnxprof.report.result import wrap
from onnxprof.results.storage import read_recording
from onnxprof.runtime.recorder.input_store import FOR_TUNING
from onnxprof.runtime.recorder.values import read_sample
from onnxprof.runtime.session_config import config_for
from tests import graphs
from tests.running import COMMAND, FIXTURES, alive, need, text_of, wait_for
from tests.runtime.injection import skip_peaks
from tests.runtime.programs import program, recorded

pytestmark = pytest.mark.usefixtures("no_report")
QUICKLY = ["run", "--runs", "2", "--warmup", "0", "--out", "out", "--"]
FIELDS = {
    "intra_op_num_threads": "3",
    "inter_op_num_threads": "2",
    "graph_optimization_level": "ort.GraphOptimizationLevel.ORT_ENABLE_BASIC",
    "execution_mode": "ort.ExecutionMode.ORT_PARALLEL",
    "execution_order": "ort.ExecutionOrder.PRIORITY_BASED",
    "enable_cpu_mem_arena": "False",
    "enable_mem_pattern": "False",
    "enable_mem_reuse": "False",
    "use_deterministic_compute": "True",
}


@pytest.mark.e2e
def test_every_option_comes_back_from_the_saved_result(monkeypatch):
    skip_peaks(monkeypatch)
    sets = "; ".join(f"options.{name} = {value}" for name, value in FIELDS.items())
    app = program(f"""
        options = ort.SessionOptions(); {sets}
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_free_dimension_override_by_name("rows", 4)
        options.add_free_dimension_override_by_denotation("DATA_BATCH", 2)
        off = ["GemmActivationFusion", "MatMulAddFusion"]
        s = ort.InferenceSession("mlp.onnx", options, disabled_optimizers=off)
        s.run(None, feed(4))
    """)
    (net := graphs.Net()).add(
        "Add", net.add("MatMul", net.input("x", ["rows", 8]), net.weight(8, 8)), net.weight(8)
    )
    graphs.save(net.model(), Path("mlp.onnx"))
    assert main([*QUICKLY, *app]) == 0
    recording = read_recording(Path("out"))
    config = config_for(
        recording.measurements[0].case, Path("mlp.onnx"), recording.program.sessions[0].config, ()
    )
    exec(config.code(), names := {})
    assert {x: getattr(names["options"], x) for x in FIELDS} == {
        x: eval(v) for x, v in FIELDS.items()
    }
    assert names["options"].get_session_config_entry("session.disable_prepacking") == "1"
    assert names["session"].get_inputs()[0].shape == [4, 8]
    assert "add_free_dimension_override_by_denotation('DATA_BATCH', 2)" in config.code()
    assert {"MatMul", "Add"} <= {kernel.op_type for kernel in recording.measurements[0].kernels}


@pytest.mark.extra
def test_a_custom_op_library_and_a_plugins_options_are_recorded():
    compiler = need(shutil.which("gcc"), "gcc")
    source = b"void *RegisterCustomOps(void *options, void *api) { return 0; }"
    subprocess.run(
        [compiler, "-shared", "-fPIC", "-xc", "-", "-o", "ops.so"], input=source, check=True
    )
    (session,) = recorded("""
        options = ort.SessionOptions()
        options.register_custom_ops_library("./ops.so")
        cpu = [d for d in ort.get_ep_devices() if d.ep_name == "CPUExecutionProvider"]
        options.add_provider_for_devices(cpu, {"use_arena": "0"})
        ort.InferenceSession("mlp.onnx", options).run(None, feed())
    """).sessions
    assert session.config.custom_ops == (str(Path("ops.so").absolute()),)
    assert session.config.provider_options == {"use_arena": "0"}


@pytest.mark.parametrize(
    "providers", [["CPUExecutionProvider"], ["AzureExecutionProvider", "CPUExecutionProvider"]]
)
def test_an_input_that_the_call_writes_over_is_kept_as_it_was(providers):
    (session,) = recorded(f"""
        s = opened(providers={providers})
        s.get_providers = lambda: {providers}
        x, binding = feed(2, 7)["x"], s.io_binding()
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_output(s.get_outputs()[0].name, "cpu", 0, np.float32, x.shape, x.ctypes.data)
        s.run_with_iobinding(binding)
        assert (x != 7).all()
    """).sessions
    assert session.stats.provider == "cpu"
    assert (read_sample(session.calls[0].files[0])["x"] == 7).all()


@pytest.mark.e2e
def test_for_tuning_every_call_is_kept():
    (folder := Path("record").absolute()).mkdir()
    run_program(
        program("s = opened(); [s.run(None, feed(1, n)) for n in range(600)]"), folder, FOR_TUNING
    )
    read_recorded(folder, Path("kept"))
    values = [np.load(file)["x"][0, 0] for file in Path("kept").glob("*/*.npz")]
    assert sorted(values) == list(range(600))


@pytest.mark.e2e
@pytest.mark.extra
def test_a_python_that_is_deleted_afterwards_is_replaced_by_the_one_behind_it(monkeypatch):
    skip_peaks(monkeypatch)
    program("opened().run(None, feed())")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], check=True)
    (next(Path("env").glob("lib/*/site-packages")) / "more.pth").write_text(
        str(Path(ort.__file__).parents[1])
    )
    assert main([*QUICKLY, "sh", "-c", "env/bin/python app.py; rm -r env"]) == 0
    assert onnxprof.load("out").sessions["replayed_ms"][0] > 0


def test_the_program_is_in_onnxprofs_process_group_and_may_leave_it():
    recorded(f"assert os.getpgrp() == {os.getpgrp()}; os.setsid(); opened()")


@pytest.mark.e2e
def test_a_program_started_in_the_background_reads_the_terminal_after_fg():
    program("opened().run(None, feed()); open('waiting', 'w'); open('read', 'w').write(input())")
    line = f"set -m; {' '.join([*COMMAND, *QUICKLY])} {sys.executable} app.py &"
    line += " until [ -e waiting ]; do sleep 0.1; done; sleep 0.3; fg"
    pid, terminal = pty.fork()
    if not pid:
        os.execvp("bash", ["bash", "-c", line])
    try:
        os.write(terminal, b"typed\n")
        wait_for(
            lambda: Path("read").exists() and Path("read").read_text() == "typed", "input()", 60
        )
    finally:
        for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
            process.kill()
        os.waitpid(pid, 0), os.close(terminal)


@pytest.mark.e2e
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGUSR1])
def test_a_signal_to_the_group_reaches_the_program_once(number):
    app = program("""
        import signal
        signals = []
        signal.signal(signal.SIGUSR1, lambda *_: signals.append(os.write(1, b"signal\\n")))
        opened(), time.sleep(0.2), print(os.getpid(), flush=True)
        while not signals:
            time.sleep(0.01)
        # This leaves time for a forwarded copy of the signal to arrive.
        time.sleep(0.3), print("end", flush=True), time.sleep(100)
    """)
    with subprocess.Popen(
        [*COMMAND, *QUICKLY, *app], stdout=subprocess.PIPE, text=True, process_group=0
    ) as run:
        process = psutil.Process(int(run.stdout.readline()))
        os.killpg(run.pid, number)
        if number == signal.SIGUSR1:
            assert [run.stdout.readline() for _ in range(2)] == ["signal\n", "end\n"]
            os.killpg(run.pid, signal.SIGKILL)
        wait_for(lambda: not alive(process), "the program's end", 60)


# `until` gives a shell command that lasts until onnxprof has left that mark, or for a minute.
UNTIL_NOTICED = """
import subprocess
def until(mark):
    path = os.path.join(os.environ["PYTHONPATH"].split(os.pathsep)[0], mark)
    return f"for n in $(seq 600); do [ -e {path} ] && break; sleep 0.1; done"
"""


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("os.fork() or (os.setsid(), os.system(until('outlived')), os._exit(0))", "daemon's fork"),
        ("import contextlib\nwith contextlib.suppress(OSError): os.setuid(54321)", "another user"),
        (
            "run = ['-c', f'import os; os.system({until(\"other-path\")!r})']\n"
            "subprocess.run([sys.executable, *run], env=os.environ | {'PYTHONPATH': '.'})",
            "another PYTHONPATH",
        ),
        ("import multiprocessing as m; m.get_context('spawn').Lock(); os.system('sleep 0.3')", ""),
    ],
)
def test_calls_that_can_go_unrecorded_get_a_note_with_the_cause(code, cause):
    notes = recorded(f"{UNTIL_NOTICED}\nopened().run(None, feed())\n{code}").notes
    assert [cause in note for note in notes] == [True] * bool(cause)


@pytest.mark.e2e
def test_a_second_interrupt_while_the_inputs_are_saved_loses_no_count():
    app, save = (
        program("s = opened(); [s.run(None, feed(2**n)) for n in range(6)]"),
        kept_inputs._save_npz,
    )

    def interrupted(*arguments):
        os.kill(os.getpid(), signal.SIGINT)
        save(*arguments)

    with mock.patch.object(kept_inputs, "_save_npz", interrupted):
        assert main([*QUICKLY, *app]) == 130
    assert onnxprof.load("out").sessions["calls"].tolist() == [6]
    assert len(list(Path("out/kept-inputs").glob("*/*.npz"))) == 1


def test_processes_side_by_side_take_the_time_of_the_busiest():
    def process(first, last, inside_s):
        return {"zero": 100, "counts": {"first_at": first, "last_at": last, "inside_s": inside_s}}

    assert elapsed_s([process(1, 3, 2), process(1, 3, 1), process(5, 7, 1)]) == pytest.approx(3)


def saved_with(**fields):
    recording = read_recording(FIXTURES / "format-2/run.json")
    recording.program.sessions = [replace(recording.program.sessions[0], **fields)]
    recording.program.wall_ms = recording.program.inside_ms = recording.program.elapsed_ms = 2700
    return wrap(recording)


def test_no_saving_is_longer_than_the_program():
    result = saved_with(total_ms=24_000, loads=40, load_ms=8_000)
    assert 0 < result._view.frames["findings"](result._tables)["time_ms"].max() < 2700
    assert "The repeats took 658 ms" in text_of(result)


def test_many_models_that_are_loaded_once_are_not_one_that_is_rebuilt():
    assert "was created 72 times" in text_of(saved_with(loads=72, load_ms=900))
    assert "was created" not in text_of(saved_with(loads=72, load_ms=900, model="further models"))
    assert "was created" not in text_of(saved_with(loads=72, load_ms=9))
