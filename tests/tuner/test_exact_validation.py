"""`tune` refuses an exact rewrite that goes wrong at other sizes or scales than the samples'."""

import os
import signal
from unittest import mock

import numpy as np
import pytest

from onnxprof.graph.graph import read_graph
from onnxprof.inputs.variations import Variations
from onnxprof.runtime.workers.untimed import UntimedWorker
from onnxprof.tuner.rounding import why_different
from tests import graphs
from tests.passes.fixing import normal
from tests.passes.test_cut_padding import batch, scorer
from tests.running import need, text_of
from tests.tuner.test_validation import edited, tuned

pytestmark = pytest.mark.usefixtures("no_report")
ROWS = [{"x": normal(4, 8, seed=seed)} for seed in range(4)]
# Any exact fix that matches a MatMul will do, since the tests supply the changed model.
FIX = "denormals_as_zero"


def classifier(before=None, saturating=True):
    """`before` adds nodes between the input and the MatMul."""
    net = graphs.Net()
    x = net.input("x", ["batch", 8])
    logits = net.dense(before(net, x) if before else x, 8, 8)
    net.add("ArgMax", net.add("Sigmoid" if saturating else "Identity", logits), axis=1)
    return net.model(kinds=[graphs.INT64])


def replaced_by(model):
    return edited(lambda proto: proto.CopyFrom(model))


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("rewritten", "reason"),
    [
        (classifier(saturating=False), "with the values of x times 30: its output"),
        (
            classifier(
                lambda net, x: net.add("Flatten", net.add("Reshape", x, net.constant([0, -1, 2])))
            ),
            "with a size of 0 for axis 0 of x: it fails where the original runs",
        ),
    ],
)
def test_a_rewrite_that_is_only_right_on_the_samples_is_refused_whatever_error_is_allowed(
    rewritten, reason
):
    original = classifier()
    rewritten.graph.node[-1].output[0] = original.graph.output[0].name
    rewritten.graph.output[0].name = original.graph.output[0].name
    with replaced_by(rewritten):
        row, best, _ = tuned(original, FIX, ROWS, max_error=9)
    assert row["output_error"] == 0 and reason in row["reason"] and best == original


@pytest.mark.e2e
def test_a_rewrite_that_ties_two_lengths_is_refused_though_they_have_one_name_and_one_size():
    original = scorer("length", "length")

    def cut_query(model):
        net = graphs.Net("cut_")
        length = net.add("Shape", "ids", start=1)
        query = net.add("Slice", "query", net.constant([0]), length, net.constant([1]))
        next(node for node in model.graph.node if "query" in node.input).input[0] = query
        nodes = [*net.nodes, *model.graph.node]
        del model.graph.node[:]
        model.graph.node.extend(nodes)
        model.graph.initializer.extend(net.weights)

    samples = [batch(seed) | {"query": normal(6, 12, 4, seed=seed)} for seed in range(4)]
    with edited(cut_query):
        row, _, _ = tuned(original, FIX, samples, max_drop=0.5)
    assert "with a size of 12 for axis 1 of query: its output" in row["reason"]


@pytest.mark.e2e
def test_a_sound_rewrite_is_kept_though_the_original_crashes_on_a_test_input():
    need(hasattr(signal, "SIGKILL"), "signals")
    net, save_outputs, crashes = graphs.Net(), UntimedWorker.save_outputs, []
    x = net.add("Einsum", net.input("x", ["batch", 8]), net.weight(8, 8), equation="bi,oi->bo")
    noise = net.add("RandomNormalLike", x)
    # At a large scale, the Sin magnifies rounding and the Exp overflows.
    model = net.model(
        net.add("Sin", net.add("Mul", x, x)), net.add("Exp", net.add("Add", x, noise))
    )

    def crashing(worker, config, inputs, *rest):
        if isinstance(inputs, dict) and not inputs["x"].size:
            crashes.append(pid := worker._worker._process.pid)
            os.kill(pid, signal.SIGKILL)
        return save_outputs(worker, config, inputs, *rest)

    with mock.patch.object(UntimedWorker, "save_outputs", crashing):
        row, _, result = tuned(model, "einsum", ROWS)
    assert row["status"] == "kept" and len(crashes) == 1
    assert "match the original on 7 test inputs" in " ".join(text_of(result).split())


@pytest.mark.e2e
def test_a_rewrite_that_reads_a_mask_as_a_length_is_refused():
    def pooling(by_length):
        net = graphs.Net()
        x = net.input("x", ["batch", "sequence"])
        mask = net.add("Cast", net.input("mask", ["rows", "tokens"], graphs.INT64), to=1)
        lengths = net.add("ReduceSum", mask, net.constant([1]))
        if by_length:
            ones = net.add("Add", net.add("Sub", mask, mask), net.constant(1, "f"))
            places = net.add("CumSum", ones, net.constant(1))
            mask = net.add("Cast", net.add("LessOrEqual", places, lengths), to=1)
        net.dense(net.add("ReduceSum", net.add("Mul", x, mask), net.constant([1])), 1, 8)
        net.nodes[-1].output[0] = "y"
        return net.model()

    samples = [{"x": normal(2, 6), "mask": (np.arange(6) < [[6], [3]]).astype(int)}]
    with replaced_by(pooling(by_length=True)):
        row, *_ = tuned(pooling(by_length=False), FIX, samples)
    assert "mask padded on the left" in row["reason"]


def test_an_input_that_sets_a_size_is_never_scaled_up():
    net = graphs.Net()
    x, size = net.input("x", [4]), net.add("Cast", net.input("length", [1]), to=graphs.INT64)
    chosen = net.add("NonZero", net.add("Mul", x, "length"))
    model = net.model(chosen, net.add("ConstantOfShape", size), kinds=[graphs.INT64])
    feed = {"x": normal(4), "length": np.array([500], "f")}
    varied = list(Variations(model, read_graph(model), feed, lambda _: True).of_values(feed))
    assert max(variation.feed["length"] for variation in varied) == 500
    assert "the values of x times 1000" in [variation.name for variation in varied]


@pytest.mark.parametrize(
    ("actual", "expected", "reason"),
    [
        ([1, 2e-7], [1, 0], ""),
        ([2e-7, 0], [0, 0], ""),
        ([1, 5, np.nan], [1, np.nan, np.inf], ""),
        ([1, np.nan], [1, 2], "is NaN or infinite"),
        ([1, 2.01], [1, 2], "has a relative error of 0.0045"),
        ([1], [1, 2], "has the shape [1], and the original's has [2]"),
    ],
)
def test_only_more_than_rounding_is_a_difference(actual, expected, reason):
    actual, expected = ({"y": np.array(values, "f")} for values in (actual, expected))
    found = why_different(actual, expected, {"y": 1.0}, {}, lambda _: expected)
    assert reason in found and bool(found) == bool(reason)
