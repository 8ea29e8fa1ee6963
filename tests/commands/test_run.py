import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pandas as pd
import pytest
from msgspec.structs import replace

import onnxprof
from onnxprof.cli import main
from onnxprof.profiler import peaks
from onnxprof.profiler.program.process import interrupts_deferred
from onnxprof.report.result import wrap
from onnxprof.results.storage import read_recording
from tests.running import COMMAND, FIXTURES, command, disturbed, text_of
from tests.runtime.programs import program

pytestmark = pytest.mark.usefixtures("no_report")

QUICKLY = ["run", "--runs", "6", "--warmup", "0", "--out", "out", "--"]


def with_fixed_times(recording):
    """Give every recorded load and call, and every replayed call of any batch size, 1 ms."""
    recording.measurements = [
        replace(case, turns=[replace(t, calls_ms=[1.0] * len(t.calls_ms)) for t in case.turns])
        for case in recording.measurements
    ]
    program = recording.program
    program.sessions = [
        replace(stats, total_ms=stats.calls, load_ms=stats.loads, first_ms=stats.first_calls)
        for stats in program.sessions
    ]
    program.wall_ms = program.inside_ms = program.elapsed_ms = sum(
        stats.total_ms + stats.load_ms for stats in program.sessions
    )
    program.stacks = []
    return wrap(recording)


@pytest.mark.e2e
def test_a_program_is_profiled_from_its_own_calls_to_the_command_that_tunes_it():
    app = program("""
        # On a busy machine, one slow write would leave no time to keep the later shape.
        from _onnxprof_recorder import counters, input_store
        input_store.SLOW_WRITE_S = input_store.EXTRA_S = counters.TIME_SHARE = 10
        print(sys.stdin.read(), sys.argv[1:])
        s = opened(providers=["CUDAExecutionProvider", "CPUExecutionProvider"])
        for rows in [2] * 30 + [64] * 10:
            s.run(None, feed(rows, 0.123456))
        for _ in range(40):
            opened(open("mlp.onnx", "rb").read()).run(None, feed())
    """)
    done = command(
        *QUICKLY, *app, "--out", "a b", input="typed", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    assert done.returncode == 0, done.stderr
    assert "typed ['--out', 'a b']\n" in done.stdout
    sessions = pd.read_csv("out/sessions.csv", index_col="model")
    assert list(sessions)[:5] == ["calls", "total_ms", "share", "loads", "load_ms"]
    assert sessions[["calls", "loads"]].T.to_dict("list") == {
        "mlp": [40, 1],
        "from bytes": [40, 40],
    }
    result = onnxprof.load("out")
    samples = result.samples[result.samples["case"].str.startswith("mlp")]
    shares = samples.groupby("shapes")["share"].sum().to_dict()
    assert shares == pytest.approx({"x 2×8": 0.75, "x 64×8": 0.25})
    text = text_of(with_fixed_times(read_recording(Path("out"))))
    for said in ("created 40 times", "fell back to CPU", "40 times at batch 1", "batch 8 had 8.0"):
        assert said in text
    assert "out/kept-inputs." in text_of(result)
    assert not [f for f in Path("out").glob("*.*") if "0.123456" in f.read_text()]
    (line,) = [line for line in done.stdout.splitlines() if line.startswith("onnxprof tune")]
    assert shlex.split(line)[2:] == ["--max-drop", "1%", "--", *app, "--out", "a b"]


@pytest.mark.e2e
def test_a_failed_program_gets_its_report_and_a_changed_model_is_not_replayed(capsys):
    app = program("opened().run(None, feed()); open('mlp.onnx', 'w').close(); sys.exit(7)")
    assert main([*QUICKLY, *app]) == 1
    text = " ".join(capsys.readouterr().out.split())
    assert "failed with status 7" in text and "was removed or changed" in text
    assert onnxprof.load("out").sessions["calls"].tolist() == [1]


@pytest.mark.e2e
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_server_and_the_report_still_comes(number):
    app = program("""
        import signal
        signal.signal(signal.SIGUSR1, lambda *_: print("reloaded", flush=True))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        opened().run(None, feed()), print("serving", flush=True), time.sleep(100)
    """)
    with subprocess.Popen([*COMMAND, *QUICKLY, *app], stdout=subprocess.PIPE, text=True) as run:
        assert run.stdout.readline() == "serving\n"
        run.send_signal(signal.SIGUSR1)
        assert run.stdout.readline() == "reloaded\n"
        run.send_signal(number)
        assert "Slowest kernels" in run.stdout.read()
    assert run.returncode == 0


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["true"], 2, "No Python loaded the recorder"),
        ([sys.executable, "-I", "-c", "pass"], 2, "python -I"),
        ([sys.executable, "-c", "exit(3)"], 1, "failed with status 3 and opened no session"),
        ([sys.executable, "-c", "pass"], 2, "never imported onnxruntime"),
        ([sys.executable, "-c", "import onnxruntime"], 2, "did not get as far"),
        (["no-such-program"], 2, "Cannot start no-such-program"),
        ([], 2, "Give the program after --"),
    ],
)
def test_a_program_without_a_session_is_told_why(words, status, message, capsys):
    assert main([*QUICKLY, *words]) == status
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_a_mistyped_option_is_refused_before_the_program_starts():
    assert main(["run", "--provider", "nope", "--", "touch", "started"]) == 2
    assert not Path("started").exists()


@pytest.mark.e2e
def test_a_block_is_recorded_and_the_runtime_is_left_as_it_was(monkeypatch):
    monkeypatch.setattr(peaks, "_plans", lambda *_: [])
    app = program("opened().run(None, feed(4))")
    run, before = ort.InferenceSession.run, dict(os.environ)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    earlier = ort.InferenceSession("mlp.onnx", options, ["CPUExecutionProvider"])
    with onnxprof.record() as recording:
        earlier.run(None, {"x": np.ones((2, 8), "f")})
        subprocess.run(app, check=True)
        with pytest.raises(ValueError, match="still going on"):
            recording.profile()
        with pytest.raises(ValueError, match="already going on"), onnxprof.record():
            pass
    assert (ort.InferenceSession.run, dict(os.environ)) == (run, before)
    options.add_session_config_entry("a.b", "c")
    result = recording.profile(runs=2)
    assert sorted(result.sessions[["calls", "loads"]].to_numpy().tolist()) == [[1, 0], [1, 1]]
    assert "opened by a relative path" in text_of(result)
    result.save("saved")
    folder = Path(onnxprof.load("saved").sessions["inputs"][0])
    assert folder.parts[0] == "saved"
    assert json.loads((folder / "onnxprof-counts.json").read_text()) == {"1.npz": 1}


def changed(side_by_side=1, slower=1.0, busy=False, **fields):
    """The saved program, in which its first model took `slower` times as long as its replay."""
    recording = read_recording(FIXTURES / "format-2/run.json")
    total_ms = wrap(recording).sessions["replayed_ms"][0] * slower
    plain = {"first_ms": 0, "between_ms": 0, "crowded": 0, "new_shapes": 1, "covered": 1}
    stats = replace(recording.program.sessions[0], **plain | {"total_ms": total_ms} | fields)
    recording.program.sessions, recording.program.side_by_side = [stats], side_by_side
    recording.program.inside_ms = total_ms
    if busy:
        recording.measurements[0] = disturbed(recording.measurements[0], range(999))
    recording.machines = {name: replace(m, cores=2) for name, m in recording.machines.items()}
    return text_of(wrap(recording))


def test_on_a_busy_machine_nothing_else_is_blamed_for_a_gap():
    fields = {"slower": 2, "new_shapes": 35, "between_ms": 1e3, "threads": 2, "side_by_side": 3}
    said = changed(busy=True, **fields)
    assert "What differed: other programs disturbed the replay." in said
    assert "new shape" not in said and "compete" not in said


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"slower": 20}, "saw nothing that explains"),
        ({"slower": 2, "first_ms": 1e3}, "first call is slower"),
        ({"slower": 0.5, "covered": 0.4}, "shapes of only 40%"),
        ({"slower": 2, "between_ms": 1e3}, "elsewhere before each call"),
        ({"slower": 2, "threads": 2, "side_by_side": 3}, "compete: 3 processes"),
        ({"slower": 2, "threads": 2, "loads": 2, "crowded": 99}, "allow_spinning"),
        ({"failed": 30}, "30 of the 40 calls of mlp raised"),
        ({"slower": 2, "new_shapes": 35}, "calls had a new shape"),
    ],
)
def test_what_only_a_program_shows_is_said_only_if_it_holds(fields, said):
    assert said in changed(**fields)
    assert said not in changed()
    if "slower" in fields:
        assert said not in changed(**fields | {"slower": 1.1})


def test_under_nohup_a_hangup_stays_ignored():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with interrupts_deferred() as interrupted:
            signal.raise_signal(signal.SIGHUP)
            assert not interrupted() and signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
    finally:
        signal.signal(signal.SIGHUP, before)
