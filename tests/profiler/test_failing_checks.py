"""A fault in one diagnostic costs only its own finding."""

from dataclasses import replace

from onnxprof.profiler.findings import DIAGNOSTICS
from tests import graphs
from tests.running import quick, text_of


def test_a_failing_check_is_named_and_keeps_the_kernel_times_and_other_causes(monkeypatch):
    def failing(context):
        raise IndexError("no such input")

    model = graphs.cnn(channels=22)
    causes = quick(model)._recording.measurements[0].causes
    monkeypatch.setitem(DIAGNOSTICS, "einsum", replace(DIAGNOSTICS["einsum"], find=failing))
    result = quick(model)
    assert result.cases["kernels_ms"][0] > 0
    assert causes and result._recording.measurements[0].causes == causes
    assert text_of(result).count("The check for einsum failed") == 1
    assert "IndexError: no such input" in text_of(result)
