import contextlib
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import onnxprof
from onnxprof.cli import main
from onnxprof.results.completeness import is_missing
from onnxprof.results.storage import read_recording
from tests.running import alive, wait_for

# The command announces its second saved round. After the next round it waits until its stdin is
# closed, so that it cannot end before a test has acted, however slow the test is.
HELD_COMMAND = """
import sys
from onnxprof.cli import main
from onnxprof.report.command_run import Run

save, rounds = Run.save, []
def save_and_hold(run, now=False):
    save(run, now=True)
    if rounds:
        sys.stdin.read()
    elif min((len(m.turns) for m in run.recording.measurements), default=0) > 1:
        rounds.append(1)
        print("saved", flush=True)
Run.save = save_and_hold
sys.exit(main())
"""


@pytest.fixture
def running(mlp_file):
    """A run that has saved its second round, and the workers of its two cases and its peaks."""
    options = "--batch 512 1024 --provider cpu --threads 1 --runs 24 --out out".split()
    process = psutil.Popen(
        [sys.executable, "-c", HELD_COMMAND, mlp_file, *options],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A background job ignores SIGINT, and its children would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert process.stdout.readline() == "saved\n"
    workers = process.children()
    assert len(workers) >= 5
    yield process, workers
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()
    wait_for(lambda: not any(map(alive, workers)), "the workers to end")


@pytest.mark.parametrize(
    ("how", "before", "after"),
    [
        (signal.SIGTERM, signal.SIG_DFL, signal.default_int_handler),
        (signal.SIGHUP, signal.SIG_DFL, signal.default_int_handler),
        (signal.SIGHUP, signal.SIG_IGN, signal.SIG_IGN),
    ],
)
def test_termination_and_a_hangup_act_as_an_interrupt_except_under_nohup(how, before, after):
    own = signal.signal(how, before)
    try:
        main(["--version"])
        assert signal.getsignal(how) == after
    finally:
        signal.signal(how, own)


@pytest.mark.e2e
def test_an_interrupt_keeps_what_was_measured(running):
    process, workers = running
    process.send_signal(signal.SIGINT)
    _, errors = process.communicate()
    assert (process.returncode, "Traceback" in errors) == (130, False)
    assert not any(map(alive, workers))
    assert onnxprof.load("out").cases[["latency_ms", "kernels_ms"]].notna().all(axis=None)
    assert "interrupted" in Path("out/report.html").read_text()
    assert is_missing(read_recording(Path("out")), "mlp")


@pytest.mark.e2e
def test_a_killed_run_takes_its_workers_along_and_leaves_its_samples(running):
    process, _ = running
    process.kill()
    process.communicate()
    assert onnxprof.load("out").cases["latency_ms"].notna().all()


@pytest.mark.e2e
def test_a_killed_worker_costs_its_own_case(running):
    process, workers = running
    # The first worker that is still there times the first case's latency.
    min(workers, key=lambda worker: worker.pid).kill()
    process.communicate()
    cases = onnxprof.load("out").cases
    assert (process.returncode, sorted(cases["status"])) == (1, ["failed", "ok"])
    assert "SIGKILL" in cases["reason"].dropna().iloc[0]
