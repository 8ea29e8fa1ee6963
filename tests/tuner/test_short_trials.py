"""Short trials and the choice of variants, with the real worker and injected times."""

import runpy
from contextlib import closing
from pathlib import Path
from unittest import mock

import onnx
import pytest

import onnxprof
from onnxprof.graph.builder import typed
from onnxprof.results.storage import read_recording
from onnxprof.runtime.session_config import SessionConfig
from onnxprof.runtime.workers.process import Interpreter
from onnxprof.runtime.workers.script.arrays import save_arrays
from onnxprof.tuner.short_trials import Contender, ShortTrials
from tests import graphs
from tests.passes.fixing import error, layers, normal
from tests.tuner.timing import faster_with, without_benchmarks

pytestmark = [pytest.mark.e2e, pytest.mark.usefixtures("no_report")]
THREADS = "intra_op_num_threads"


@pytest.fixture
def short_trial(tmp_path):
    """Run two real sessions of two threads, and give each round the times from a function."""
    save_arrays(inputs := tmp_path / "x.npz", {"x": normal(1, 64)})
    config = SessionConfig(
        graphs.save(graphs.mlp(), tmp_path / "m.onnx"), session_options={THREADS: "2"}
    )
    rounds = ShortTrials._rounds

    def run(times_ms, same_pool=True):
        def injected(timer, contenders):
            threads = int(contenders[0].config.session_options[THREADS])
            for number, _ in enumerate(rounds(timer, contenders), 1):
                yield number * 0.05, times_ms(threads, number)

        with (
            mock.patch.object(ShortTrials, "_rounds", injected),
            closing(ShortTrials(Interpreter())) as timer,
        ):
            return timer.run([Contender(config, [inputs])] * 2, same_pool)

    return run


def busy(threads, _):
    return [0, 0] if threads > 1 else [10, 8]


def test_a_busy_machine_is_timed_on_one_thread(short_trial):
    result = short_trial(busy)
    assert (result.ratios[0].value, result.on_one_thread) == (pytest.approx(0.8), True)


def test_a_busy_machine_gives_no_verdict_on_thread_settings(short_trial):
    assert short_trial(busy, same_pool=False).ratios == []


def test_a_few_disturbed_rounds_do_not_make_a_machine_busy(short_trial):
    result = short_trial(lambda threads, number: [10, 0] if number < 3 else [10, 5 * threads + 10])
    assert (result.ratios[0].value, result.on_one_thread) == (pytest.approx(2), False)


def convolutions():
    net = graphs.Net()
    x = net.input("x", ["n", 64, 28, 28])
    for name in ("first", "second"):
        x = net.add("Relu", net.conv(x, 64, 64, name))
    return net.model(net.conv(x, 64, 64, "pointwise", size=1))


def test_each_layer_gets_its_fastest_variant_and_a_resumed_search_builds_the_same():
    path = graphs.save(convolutions(), Path("model.onnx"))
    with without_benchmarks(faster_with("winograd"), profiled=True):
        onnxprof.tune(path, goal="latency", threads=1, out="out")
        tuned = onnx.load("out/best.onnx")
        (change,) = read_recording(path.parent / "out").result.winner
        onnxprof.tune(resume="out")
    # The injected times favour the last variant, which is the one of the other kind.
    assert dict(change.variants) == dict.fromkeys(("first", "second"), "[[[4,3],[4,3]],49,true]")
    assert [layers(tuned)[name] for name in ("first", "pointwise")] == ["Scan", "Conv"]
    assert error(convolutions(), tuned, {"x": normal(3, 64, 28, 28)}) < 1e-5
    assert onnx.load("out/best.onnx") == tuned


def test_layers_are_timed_when_only_an_earlier_pass_makes_them_match():
    model = convolutions()
    model.graph.input.extend(typed(w.name, "f", list(w.dims)) for w in model.graph.initializer)
    with without_benchmarks(faster_with("winograd", "weights_as_inputs"), profiled=True):
        onnxprof.tune(graphs.save(model, Path("model.onnx")), goal="latency", threads=1, out="out")
    assert layers(onnx.load("out/best.onnx"))["first"] == "Scan"


def test_a_lossy_winner_comes_with_the_best_exact_model():
    path = graphs.save(convolutions(), Path("model.onnx"))

    def call_ms(case):
        return {("winograd",): 8, ("int8_static",): 4, (): 10}.get(case.fixes, 20)

    with without_benchmarks(call_ms, profiled=True):
        result = onnxprof.tune(path, goal="latency", threads=1, max_error=0.2, out="out")
    assert result.best["fixes"] == "int8_static"
    assert (
        "With exact changes alone (winograd), the search's trials made the model 1.25× as fast. "
        "The lossy version was 2.00× as fast as that."
    ) in result.findings
    feed = {"x": normal(1, 64, 28, 28)}
    assert error(convolutions(), onnx.load("out/best-exact/best.onnx"), feed) < 1e-5
    session = runpy.run_path("out/best-exact/best.py")["session"]()
    assert Path(session._model_path).parts[-2:] == ("best-exact", "best.onnx")
