"""Fixtures that run commands on the null device."""

import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

import onnxprof
from onnxprof.cli import main
from tests.running import command, need
from tests.runtime.injection import check_providers_once, skip_peaks

BRIEFLY = ["--runs", "6", "--warmup", "1"]


@pytest.fixture(scope="session")
def preload(tmp_path_factory):
    runtime = Path(find_spec("onnxruntime").origin).parent
    cuda = (runtime / "capi/libonnxruntime_providers_cuda.so").exists()
    need(cuda and shutil.which("gcc") and find_spec("cupti"), "onnxruntime-gpu, CUPTI and gcc")
    build = [Path(__file__).parent / "build", sys.executable]
    return subprocess.check_output([*build, tmp_path_factory.mktemp("null")], text=True).strip()


@pytest.fixture
def on_null_device(preload, tmp_path):
    """Runs a command on the null device. Keyword arguments set its NULL_GPU_ variables."""

    def run(*arguments, **device):
        device["state"] = tempfile.mkdtemp(dir=tmp_path)
        variables = {f"NULL_GPU_{name.upper()}": str(value) for name, value in device.items()}
        found = command(*arguments, env=os.environ | variables | {"LD_PRELOAD": preload})
        assert "Traceback" not in found.stderr, found.stderr
        return found

    return run


@pytest.fixture
def measured(on_null_device):
    """The same, for a command that measures on CUDA. It returns the saved result."""

    def measured(*arguments, status=0, provider=("cuda",), **device):
        chosen = ["--provider", *provider] if provider else []
        briefly = BRIEFLY[2 * ("--runs" in arguments) :]
        found = on_null_device(*arguments, *chosen, *briefly, "--out", "out", **device)
        assert found.returncode == status, found.stdout + found.stderr
        return onnxprof.load("out")

    return measured


@pytest.fixture
def measured_here(preload, monkeypatch, no_report, tmp_path):
    """Like `measured`, but far quicker: the command runs in this process, and measures no peaks.

    Only its workers get the null device, so the driver's name, memory and mode are unknown to it.
    """
    check_providers_once(monkeypatch, "null GPU")
    skip_peaks(monkeypatch)

    def measured_here(*arguments, status=0, provider=("cuda",), command=(), **device):
        monkeypatch.setenv("LD_PRELOAD", preload)
        for name, value in (device | {"state": tempfile.mkdtemp(dir=tmp_path)}).items():
            monkeypatch.setenv(f"NULL_GPU_{name.upper()}", str(value))
        chosen, program = (
            ["--provider", *provider] * bool(provider),
            ["--", *command] * bool(command),
        )
        assert main([*map(str, arguments), *chosen, *BRIEFLY, "--out", "out", *program]) == status
        return onnxprof.load("out")

    return measured_here
