import contextlib
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

import onnxprof
from onnxprof.results.completeness import is_missing
from onnxprof.results.storage import read_recording
from tests.running import COMMAND, alive, wait_for


def rounds_saved():
    with contextlib.suppress(ValueError):
        return min(len(m.turns) for m in read_recording(Path("out")).measurements)


@pytest.fixture
def running(mlp_file):
    """A run that has saved its first round, and the workers of its two cases and its ceilings."""
    options = "--batch 512 1024 --provider cpu --threads 1 --runs 20000 --out out".split()
    process = psutil.Popen(
        [*COMMAND, mlp_file, *options],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A background job ignores SIGINT, and its children would inherit that.
        preexec_fn=lambda: [
            signal.signal(s, signal.SIG_DFL) for s in (signal.SIGINT, signal.SIGHUP)
        ],
    )
    wait_for(rounds_saved, "a saved round")
    workers = process.children()
    assert len(workers) == 5
    yield process, workers
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()
    wait_for(lambda: not any(map(alive, workers)), "the workers to end", 20)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupt_keeps_what_was_measured(running, how):
    process, workers = running
    process.send_signal(how)
    _, errors = process.communicate()
    assert (process.returncode, "Traceback" in errors) == (130, False)
    assert not any(map(alive, workers))
    assert onnxprof.load("out").cases[["latency_ms", "kernels_ms"]].notna().all(axis=None)
    assert "interrupted" in Path("out/report.html").read_text()
    assert is_missing(read_recording(Path("out")), "mlp")


def test_a_killed_run_takes_its_workers_along_and_leaves_its_samples(running):
    process, _ = running
    process.kill()
    process.communicate()
    assert onnxprof.load("out").cases["latency_ms"].notna().all()


def test_a_killed_worker_costs_its_own_case(running):
    process, workers = running
    sorted(workers, key=lambda worker: worker.pid)[-2].kill()
    process.communicate()
    cases = onnxprof.load("out").cases
    assert (process.returncode, sorted(cases["status"])) == (1, ["failed", "ok"])
    assert "SIGKILL" in cases["reason"].dropna().iloc[0]
