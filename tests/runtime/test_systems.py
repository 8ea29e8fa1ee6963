"""Suspension, a full disk, and what differs on other systems."""

import errno
import queue
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest

import onnxprof
from onnxprof.inputs.sources.export_job import ExportJob, cache_path
from onnxprof.profiler import peaks
from onnxprof.report import command_run as run
from onnxprof.runtime.devices import machine
from onnxprof.runtime.workers.children import call_in_child
from onnxprof.runtime.workers.process import SLICE_S, Interpreter, WorkerProcess
from tests.runtime.injection import skip_peaks

BRIEF = {"provider": "cpu", "threads": 1, "runs": 2, "warmup": 0}


def test_time_spent_suspended_does_not_count_against_the_timeout(monkeypatch):
    with WorkerProcess(Interpreter()) as worker, monkeypatch.context() as clocks:
        worker.ask("ready")
        replies, waits_s = worker._replies, []

        def get(timeout):
            """The first wait ends empty-handed, an hour later by every clock."""
            waits_s.append(timeout)
            if len(waits_s) > 1:
                return replies.get()
            for name in ("monotonic", "perf_counter", "time"):
                later = mock.Mock(return_value=getattr(time, name)() + 3600)
                clocks.setattr(time, name, later)
            raise queue.Empty

        worker._replies = mock.Mock(get=get, put=replies.put)
        worker.ask("ready", wait_s=2)
    assert waits_s == [SLICE_S] * 2


def test_a_child_leaves_no_temporary_files(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    call_in_child("tempfile:mkdtemp", {})
    assert not list(tmp_path.iterdir())


@pytest.mark.e2e
def test_no_room_for_measuring_the_peaks_costs_only_them(mlp_file):
    with mock.patch.object(peaks, "built_plan", side_effect=OSError(errno.ENOSPC, "No space")):
        result = onnxprof.profile(mlp_file, **BRIEF)
    assert result.cases["kernels_ms"][0] > 0
    assert "bandwidth were not measured: No space" in repr(result)


@pytest.mark.e2e
def test_a_file_that_cannot_be_removed_costs_nothing(mlp_file, monkeypatch, no_report):
    skip_peaks(monkeypatch)
    with mock.patch.object(run, "shutil", **{"rmtree.side_effect": PermissionError}):
        onnxprof.profile(mlp_file, out="out", **BRIEF)
    assert "interrupted" not in repr(onnxprof.load("out"))


def test_instruction_sets_are_found_without_proc():
    known = machine.describe_machine().instruction_sets
    with mock.patch.object(machine, "_read", return_value=""):
        found = machine.describe_machine().instruction_sets
    assert {"avx2", "avx512_vnni", "asimd"} & {*known} <= {*found} and found


def test_exports_go_to_the_users_cache_unless_there_is_a_models_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("ONNXPROF_MODELS")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert (
        cache_path(ExportJob("torchvision", "resnet18")).parent
        == tmp_path / "cache/onnxprof/models"
    )
    Path("models").mkdir()
    assert cache_path(ExportJob("torchvision", "resnet18")).parent == Path("models")
