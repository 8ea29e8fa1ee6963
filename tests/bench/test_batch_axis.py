from pathlib import Path

import onnx
import pytest

from onnxprof.bench.planners import planner_for
from onnxprof.inputs.sources.model_files import resolve
from onnxprof.results.settings import make_settings
from onnxprof.runtime.context import Context
from onnxprof.runtime.host import working_host
from tests import graphs
from tests.graphs import Net
from tests.running import quick


def planned(model, batch):
    """Return each case's measurement as it is before any timing."""
    settings = make_settings({"batch": batch, "threads": 1, "provider": "cpu"})
    context = Context(Path.cwd())
    (source,) = resolve([model], settings, context)
    with planner_for(source, working_host(settings, context), convert=None) as planner:
        return [plan.measurement for plan in planner.plans()]


@pytest.mark.e2e
def test_a_fixed_batch_and_its_reshape_are_freed_on_a_copy(tmp_path):
    path = graphs.save(graphs.cnn(batch=1), tmp_path / "fixed.onnx")
    before = path.read_bytes()
    result = quick(path, batch=[1, 4])
    assert result.cases["macs"][1] == 4 * result.cases["macs"][0]
    assert "only takes a batch of 1" in repr(result)
    assert path.read_bytes() == before


@pytest.mark.e2e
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
    single, batched = planned(net.model(), [1, 4])
    assert single.may_run
    if batch == "batch":
        assert batched.may_run and "could not be confirmed" in " ".join(batched.notes)
    else:
        assert batched.status == "skipped" and "cannot run a batch of 4" in batched.reason


def test_a_model_without_a_batch_axis_runs_once():
    single, batched = planned(graphs.chain(2), [1, 2])
    assert single.may_run and batched.status == "skipped" and "batch axis" in batched.reason
