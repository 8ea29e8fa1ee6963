"""Ways to run onnxprof from a test."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import get_args
from unittest import mock

import psutil
import pytest
from msgspec.structs import replace

from onnxprof.commands.profile import sweep_model
from onnxprof.inputs.sources.model_files import resolve
from onnxprof.profiler import peaks
from onnxprof.report.result import wrap
from onnxprof.results.case import Case
from onnxprof.results.measurement import Measurement, Status
from onnxprof.results.recording import AnyRecording, ProfileRecording, Source
from onnxprof.results.settings import make_settings
from onnxprof.results.turn import Turn
from onnxprof.runtime.context import Context
from onnxprof.runtime.host import working_host

FIXTURES = Path(__file__).parent / "fixtures"
COMMAND = [sys.executable, "-m", "onnxprof"]
BRIEFLY = ["--runs", "4", "--warmup", "0", "--threads", "1"]


def quick(model, **options):
    """A profile with a few runs. It does not measure the peaks, which take most of a small run."""
    settings = make_settings({"runs": 3, "warmup": 0, "threads": 1, "provider": "cpu"} | options)
    recording = ProfileRecording(settings=settings)
    with tempfile.TemporaryDirectory() as scratch:
        context = Context(Path(scratch))
        recording.sources = resolve([model], settings, context)
        host = working_host(settings, context)
        with mock.patch.object(peaks, "_plans", return_value=[]):
            sweep_model(recording, recording.sources[0], host)
    return wrap(recording)


def command(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False, **options
    )


def timed(medians_ms, batch=1, group=0, blocks=1, **case):
    """A measurement with one call in each round."""
    turns = [Turn(i, float(i), [float(ms)], i % blocks) for i, ms in enumerate(medians_ms)]
    return Measurement(Case("model", batch=batch, **case), Status.OK, group=group, turns=turns)


def wait_for(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return found


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def need(thing, what):
    """Skip without it, except in CI, which installs everything."""
    if not thing:
        (pytest.fail if os.environ.get("ONNXPROF_TEST_EVERYTHING") else pytest.skip)(
            f"needs {what}"
        )
    return thing


def disturbed(measurement, rounds):
    """The same, but with every call of those rounds disturbed, and none of the others."""
    turns = [
        replace(turn, disturbed=list(range(len(turn.calls_ms))) if turn.round in rounds else [])
        for turn in measurement.turns
    ]
    return replace(measurement, turns=turns)


def recorded(*measurements, kind="profile", **fields):
    """The result of a run that measured these."""
    (make,) = (x for x in get_args(AnyRecording) if x.__struct_config__.tag == kind)
    return wrap(make(sources=[Source("model", "")], measurements=list(measurements), **fields))


def text_of(result):
    return " ".join(repr(result).split())
