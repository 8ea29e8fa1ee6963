"""--size, on ONNX files."""

import numpy as np
import pytest

from onnxprof.errors import InputError
from onnxprof.results.settings import make_settings
from tests.graphs import Net
from tests.inputs.shortcuts import planner_of
from tests.running import quick


def taking(shape):
    net = Net()
    net.add("Relu", net.input("x", shape))
    return net.model()


def shapes(model, **options):
    planner = planner_of(model, **options)
    workloads = (next(planner.candidates(point)) for point in planner.points())
    return [workload.shapes(workload.default_batch)["x"] for workload in workloads]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (224, ("224x224",)),
        ("480X640", ("480x640",)),
        ([160, "160×160", (48, 64), np.int64(32)], ("160x160", "48x64", "32x32")),
    ],
)
def test_a_size_may_be_written_in_several_ways(given, expected):
    assert make_settings({"size": given}).size == expected


@pytest.mark.parametrize("given", [0, -3, 2.5, "3x4x5", "big", 100_000, (480, 640)])
def test_anything_else_is_refused(given):
    with pytest.raises(InputError, match="size"):
        make_settings({"size": given})


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        (["N", 3, "height", "width"], [1, 3, 48, 64]),
        ([1, 3, None, None], [1, 3, 48, 64]),
        (["batch", None, None, 3], [1, 48, 64, 3]),
        ([1, 3, "W", "H"], [1, 3, 64, 48]),
        ([1, 3, 48, "width"], [1, 3, 48, 64]),
        ([1, 3, 48, 64], [1, 3, 48, 64]),
        ([1, 3, 16, None, None], [1, 3, 16, 48, 64]),
        ([3, None, None], [3, 48, 64]),
    ],
)
def test_it_finds_the_height_and_the_width(declared, expected):
    assert shapes(taking(declared), size="48x64") == [expected]


@pytest.mark.parametrize(
    ("declared", "options", "message"),
    [
        ([1, 3, 224, 224], {}, "needs an input with a dynamic height"),
        (["batch", "sequence"], {}, "needs an input with a dynamic height"),
        ([1, 3, 32, "width"], {}, "fixed 32 pixels"),
        ([1, 3, "side", "side"], {}, "square"),
        ([1, 3, "height", "width"], {"dim": {"height": 8}}, "both --dim and --size"),
    ],
)
def test_a_size_that_the_file_cannot_take_is_refused(declared, options, message):
    with pytest.raises(InputError, match=message):
        shapes(taking(declared), size="48x64", **options)


@pytest.mark.e2e
def test_a_sweep_has_a_case_for_each_size_and_a_curve_against_the_pixels():
    net = Net()
    net.conv(net.input("x", ["batch", 3, "height", "width"]), 3, 8)
    result = quick(net.model(), size=[32, 16, "16x24"])
    assert list(result.cases["size"]) == ["32x32", "16x16", "16x24"]
    assert list(result.cases["macs"]) == [pixels * 8 * 27 for pixels in (1024, 256, 384)]
    assert set(result.scaling["axis"]) == {"size"}
    axes = result.plot.latency().axes[0]
    assert list(axes.lines[0].get_xdata()) == [256, 384, 1024]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["16x16", "16x24", "32x32"]
