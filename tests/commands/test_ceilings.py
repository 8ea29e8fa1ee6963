from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from onnxprof.commands.steps import ceilings
from onnxprof.measure.context import Context
from onnxprof.model.ceiling_model import STREAM
from onnxprof.results.recording import Kernel, new_recording
from tests.running import timed


def convolution(gflops_per_s):
    return Kernel("conv", "Conv", [1e6 / gflops_per_s], "cpu", flops=10**9)


@pytest.mark.parametrize(
    ("readings", "expected"),
    [([105, 200, 200], 105), ([60, 98, 200], 98), ([60, 70, 50, 200], 70)],
)
def test_a_ceiling_is_measured_again_while_the_model_beats_it(
    readings, expected, monkeypatch, tmp_path
):
    stream = Kernel("add", "Add", [1], "cpu", layers=[STREAM], read_bytes=2000, written_bytes=1000)
    attempts = ([convolution(rate), stream] for rate in readings)
    monkeypatch.setattr(ceilings, "_measure", lambda *_: next(attempts))
    recording = new_recording("profile")
    recording.measurements = [
        replace(timed([10], provider="cpu", threads=1), kernels=[convolution(100)])
    ]
    ceilings.add_ceilings(recording, SimpleNamespace(name="", context=Context(tmp_path)))
    (ceiling,) = recording.ceilings
    assert (ceiling.gflops_per_s, ceiling.gb_per_s) == ({"fp32": expected}, 3)
