from pathlib import Path

import onnx
import pytest

from tests import graphs
from tests.graphs import Net
from tests.running import quick, text_of


def test_a_fixed_batch_and_its_reshape_are_freed_on_a_copy(tmp_path):
    path = graphs.save(graphs.cnn(batch=1), tmp_path / "fixed.onnx")
    before = path.read_bytes()
    result = quick(path, batch=[1, 4])
    assert result.cases["macs"][1] == 4 * result.cases["macs"][0]
    assert "only takes a batch of 1" in repr(result)
    assert path.read_bytes() == before


def test_a_published_model_with_a_fixed_batch():
    path = Path(onnx.__file__).parent / "backend/test/data/light/light_shufflenet.onnx"
    cases = quick(path, batch=[1, 2], runs=1).cases
    assert cases["macs"][1] == 2 * cases["macs"][0]


@pytest.mark.parametrize("batch", [1, "batch"])
@pytest.mark.parametrize(
    "misbehave",
    [
        lambda net, x: net.add("Softmax", x, axis=0),
        lambda net, x: net.add("Slice", x, net.constant([0]), net.constant([1])),
        lambda net, x: net.add(
            "Slice", x, *(net.constant([value]) for value in (-1, -(10**9), 0, -1))
        ),
    ],
    ids=["mixes", "drops", "reverses"],
)
def test_a_model_that_mistreats_samples_is_refused_unless_it_declares_a_batch(batch, misbehave):
    net = Net()
    misbehave(net, net.dense(net.input("x", [batch, 8]), 8, 8))
    result = quick(net.model(), batch=[1, 4])
    assert list(result.cases["status"]) == ["ok", "ok" if batch == "batch" else "skipped"]
    words = "could not be confirmed" if batch == "batch" else "cannot run a batch of 4"
    assert words in text_of(result)


def test_a_model_without_a_batch_axis_runs_once():
    cases = quick(graphs.chain(2), batch=[1, 2]).cases
    assert list(cases["status"]) == ["ok", "skipped"]
    assert "batch axis" in cases["reason"][1]
