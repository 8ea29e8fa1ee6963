"""Several models side by side: in pandas, in the terminal and in charts."""

import pytest
from msgspec.structs import replace

from onnxprof.errors import InputError
from onnxprof.report import terminal
from onnxprof.report.result import wrap
from onnxprof.results.recording import ProfileRecording, Source
from onnxprof.results.score import Score
from tests.profiler.test_regions import PEAKS, case, kernel
from tests.running import recorded, text_of

NAMES = ("mobilenet_v3_large", "shufflenet_v2_x1_0", "efficientnet_v2_s", "convnext_tiny")


def of_model(name, kernels, **more):
    measurement = case(kernels, **more)
    return replace(measurement, case=replace(measurement.case, model=name))


@pytest.fixture
def result():
    others = ("LayerNormalization", "Transpose", "Softmax", "Relu", "Add", "MaxPool", "Cast")
    cases = [
        of_model(
            name,
            [kernel("conv", "Conv", 3 * batch, 1.5 * batch * place)]
            + [kernel(op, op, batch, 0.5) for op in others],
            batch=batch,
        )
        for place, name in enumerate(NAMES, 1)
        for batch in (1, 2)
    ]
    sources = [Source(name, name) for name in NAMES]
    return wrap(ProfileRecording(sources=sources, measurements=cases, peaks=PEAKS))


def test_a_groupby_needs_no_merge(result):
    for frame in (result.kernels, result.op_types, result.modules, result.kinds, result.shapes):
        totals = frame.groupby(["model", "batch", "threads", "precision"])["time_ms"].sum()
        assert list(totals[NAMES[0]]) == pytest.approx([10, 20]) and len(totals) == 8
    assert list(result.cases["efficiency"][:4]) == pytest.approx([0.15, 0.15, 0.3, 0.3])


@pytest.mark.parametrize("width", [80, 100])
def test_no_name_or_heading_is_broken_inside_a_word(result, width):
    text = terminal.plain_text(terminal.at_a_glance(result._summary, width), width)
    table = text.partition("Share of kernel time by kind")[2].partition("Latency")[0]
    assert {*(f"{name}," for name in NAMES), "normalisation", "movement"} <= set(table.split())


def test_the_charts_show_every_model(result):
    for figure in (result.plot.op_types(), result.plot.kinds()):
        labels = "".join(x.get_text() for x in figure.axes[0].get_yticklabels()).replace("\n", "")
        assert all(name in labels for name in NAMES)
    legend = [text.get_text() for text in result.plot.efficiency().legends[0].texts]
    assert legend[0].strip() == "mobilenet_v3_large, batch 1 (15% of peak)" and len(legend) == 5


def test_a_case_is_found_by_any_name_that_is_printed(result):
    for name in (3, result.cases["case"][3], f"{NAMES[1]}, batch 2", f"Batch 2,{NAMES[1]}"):
        assert result.plot.layers(name).axes[0].dataLim.ymax == pytest.approx(6)
    with pytest.raises(InputError, match="fits several cases"):
        result.plot.layers("batch 2")
    with pytest.raises(InputError, match="There is no case batch 3"):
        result.plot.layers("batch 3")


@pytest.mark.parametrize(
    ("width", "work_ms", "ruined"), [(9, 2, False), (8, 2, True), (9, 1, True)]
)
def test_only_a_copy_of_one_architecture_is_called_ruined(width, work_ms, ruined):
    a, b = (
        of_model(name, [kernel("fc", "MatMul", 3, ms, outputs=[("float", [size, 4])])])
        for name, size, ms in (("a", 8, 1), ("b", width, work_ms))
    )
    b = replace(
        b, output_error=1.0, error_samples=50, score=Score("top1", ("y",), 1.0, 0.0, 50, 0.0, 1.0)
    )
    text = text_of(recorded(a, b, kind="compare", pairs=[(0, 1)]))
    assert ("are wrong" in text) == ruined and ("two different models" in text) != ruined
    assert ("B failed a check" in text) == ruined
