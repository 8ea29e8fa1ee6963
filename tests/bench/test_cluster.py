"""A real scheduler and real workers, on loopback."""

import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
from distributed import Client

import onnxprof
from onnxprof.cli import main
from onnxprof.results.storage import read_recording
from tests import graphs
from tests.running import BRIEFLY, COMMAND, alive, command, wait_for

pytestmark = [pytest.mark.e2e, pytest.mark.usefixtures("no_report")]
OPTIONS = {"provider": "cpu", "threads": 1, "runs": 3, "warmup": 0}


class Cluster:
    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        file = folder / "scheduler.json"
        self._start("scheduler", "scheduler", "--port", "0", "--scheduler-file", file)
        text = wait_for(lambda: file.exists() and file.read_text(), "the scheduler")
        self.address = json.loads(text)["address"]
        self.client = stack.enter_context(Client(self.address, set_as_default=False))

    def _start(self, name, *arguments, host=""):
        (self._folder / name).mkdir()
        temporary = self._folder / f"temporary-{host}"
        temporary.mkdir(exist_ok=True)
        local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        process = psutil.Popen(
            [sys.executable, "-m", "dask", *map(str, arguments), *local],
            cwd=self._folder / name,
            env=os.environ | {"ONNXPROF_HOST": host, "TMPDIR": str(temporary)},
            stderr=subprocess.DEVNULL,
        )
        self._stack.callback(kill, process)
        return process

    def add_workers(self, *hosts):
        workers = [
            self._start(f"worker{index}", "worker", self.address, "--nthreads", "1", host=host)
            for index, host in enumerate(hosts)
        ]
        self.client.wait_for_workers(len(hosts), timeout=180)
        return workers


def kill(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


def job_of(worker):
    """The process in which a Dask worker is running a sweep."""
    with contextlib.suppress(psutil.Error):
        children = worker.children(recursive=True)
        return next(
            (c for c in children if "onnxprof.runtime.workers.children" in c.cmdline()), None
        )


@pytest.fixture
def cluster(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Cluster(tmp_path, stack)


@pytest.fixture
def models(tmp_path):
    """Relative paths, which mean nothing in a worker's folder."""
    names = [f"m{index}.onnx" for index in range(3)]
    for index, name in enumerate(names):
        model = graphs.mlp([f"dense{layer}" for layer in range(index + 1)], width=32)
        onnx.save(model, name, save_as_external_data=True, location=f"w{index}")
    return names


def start(*arguments, program=COMMAND):
    arguments = [*arguments, "--provider", "cpu", *BRIEFLY, "--out", "out"]
    return psutil.Popen([*program, *arguments], stdout=subprocess.DEVNULL)


def finished():
    with contextlib.suppress(ValueError):
        return [m for m in read_recording(Path("out")).measurements if m.kernels]


def test_tables_are_as_in_a_local_run_and_a_hosts_jobs_never_overlap(cluster, models):
    cluster.add_workers("one", "one")
    Path("data").mkdir()
    np.save("data/a.npy", np.ones((1, 32), "f"))
    Path("data/notes.txt").touch()
    options = OPTIONS | {"batch": [1, 2], "inputs": "data"}
    remote = onnxprof.profile(models[:2], cluster=cluster.client, **options)
    local = onnxprof.profile(models[:2], **options)
    assert "Skipped 1 file in data" in repr(remote)
    for name in ("cases", "kernels", "op_types", "modules"):
        ours, theirs = getattr(remote, name), getattr(local, name)
        assert (list(ours), list(ours["case"])) == (list(theirs), list(theirs["case"]))
    assert set(remote.cases["host"]) == {"one"}
    assert "Models" in repr(remote)
    spans = sorted((m.started_at, m.ended_at, m.case.model) for m in remote._recording.measurements)
    assert all(a[1] <= b[0] for a, b in itertools.combinations(spans, 2) if a[2] != b[2])


@pytest.mark.slow
def test_a_lost_workers_job_runs_again_free_of_dasks_settings(cluster, models):
    workers = cluster.add_workers("one", "one")
    run = start(*models[:2], "--cluster", cluster.address)
    busy = wait_for(lambda: next(filter(job_of, workers), None), "a job")
    job = wait_for(lambda: job_of(busy), "its process")
    assert job.parent().environ()["OMP_NUM_THREADS"] == "1"
    assert not {"OMP_NUM_THREADS", "MALLOC_TRIM_THRESHOLD_"} & job.environ().keys()
    for process in (busy, job.parent()):
        process.kill()
    assert run.wait() == 0
    cases = onnxprof.load("out").cases
    assert cases[["model", "status"]].values.tolist() == [["m0", "ok"], ["m1", "ok"]]
    assert not alive(job)


@pytest.mark.slow
def test_each_host_runs_every_model_and_a_lost_host_is_marked(cluster, models):
    _, doomed = cluster.add_workers("one", "two")
    run = start(*models[:2], "--cluster", cluster.address, "--each-host")
    wait_for(lambda: job_of(doomed), "a job")
    kill(doomed)
    assert run.wait() == 1
    cases = onnxprof.load("out").cases
    assert sorted(cases[["host", "model", "status"]].values.tolist()) == [
        ["one", "m0", "ok"],
        ["one", "m1", "ok"],
        ["two", "m0", "failed"],
        ["two", "m1", "failed"],
    ]


# The command line, but it never gets past the first model, and so is killed at a known point.
STALLING = """
import time
from onnxprof.cli import main
from onnxprof.commands import profile

def sweep_model(recording, source, host, real=profile.sweep_model):
    while source.name != "m0":
        host.context.save()
        time.sleep(0.05)
    real(recording, source, host)

profile.sweep_model = sweep_model
main()
"""


@pytest.mark.parametrize("where", [pytest.param("cluster", marks=pytest.mark.slow), "locally"])
def test_resume_measures_only_what_a_killed_run_left(where, request, models):
    if where == "cluster":
        cluster = request.getfixturevalue("cluster")
        cluster.add_workers("one")
        options = ["--cluster", cluster.address]
        run = start(*models, *options)
    else:
        options, models = [], models[:2]
        run = start(*models, program=[sys.executable, "-c", STALLING])
    try:
        wait_for(finished, "a first result")
    finally:
        run.kill()
        run.wait()
    before = finished()
    assert len(before) < len(models)
    assert main(["--resume", "out", *options]) == 0
    after = finished()
    assert [f"{m.case.model}.onnx" for m in after] == models
    assert after[: len(before)] == before
    assert len(onnxprof.load("out").cases) == len(models)


@pytest.mark.slow
def test_an_unreachable_scheduler_gets_one_message(models):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        found = command(models[0], "--cluster", f"tcp://127.0.0.1:{unused.getsockname()[1]}")
    (line,) = found.stderr.splitlines()
    assert (found.returncode, "No Dask scheduler answers" in line) == (2, True)


def test_a_scheduler_without_onnxprof_is_named(mlp_file):
    code = (
        "import sys; sys.modules['onnxprof'] = None; from distributed.cli.dask_scheduler import *"
    )
    flags = (
        "--host 127.0.0.1 --port 0 --no-dashboard --dashboard-address 127.0.0.1:0 "
        "--scheduler-file s.json"
    )
    with subprocess.Popen([sys.executable, "-c", f"{code}; main()", *flags.split()]) as scheduler:
        try:
            text = wait_for(lambda: Path("s.json").exists() and Path("s.json").read_text(), "it")
            with pytest.raises(ValueError, match="scheduler needs onnxprof installed"):
                onnxprof.profile(mlp_file, cluster=json.loads(text)["address"], **OPTIONS)
        finally:
            scheduler.kill()
