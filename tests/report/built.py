"""Results with fixed times, so that no test of a view depends on how fast this machine runs."""

from pathlib import Path

from msgspec.structs import replace

import onnxprof
from onnxprof.report.result import wrap
from onnxprof.results.measurement import Kernel
from onnxprof.results.storage import read_recording
from tests.running import FIXTURES, timed


def with_samples():
    """Load a saved profile of `graphs.encoder()` on three inputs, of 2, 9 and 30 tokens."""
    return onnxprof.load(Path(__file__).with_name("samples.json"))


def generation():
    """Load a saved generation of 3 tokens, and repeat its steps to make 30."""
    recording = read_recording(FIXTURES / "format-2/profile-generation.json")
    whole = recording.measurements[0]
    turns = [replace(turn, steps_ms=turn.steps_ms * 10) for turn in whole.turns]
    longer = replace(whole.generation, tokens=whole.generation.tokens * 10)
    recording.measurements[0] = replace(whole, turns=turns, generation=longer)
    return wrap(recording)


def with_layers(names, time_us=100.0, **case):
    """Return a measurement with an equally slow MatMul kernel for each layer name."""
    cost = {"flops": 10**6, "read_bytes": 10**5, "written_bytes": 0}
    kernels = [
        Kernel(name, "MatMul", [time_us] * 8, "cpu", "model", [name], ["MatMul"], **cost)
        for name in names
    ]
    return replace(timed([len(names) * time_us / 1e3] * 8, **case), kernels=kernels)
