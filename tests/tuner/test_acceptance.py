"""A lossy candidate is kept only if a confidence bound on its loss is within the limit."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import beta

import onnxprof
from onnxprof.bench.metrics.loss_bound import Losses
from onnxprof.bench.metrics.scorer import paired_score
from onnxprof.cli import main
from onnxprof.inputs.dataset import Dataset, samples_to_validate_on
from onnxprof.results.tune import Outcome, TuneRequest
from onnxprof.tuner.acceptance import Quality, decide, risk_after
from tests import graphs
from tests.passes.fixing import layers, normal
from tests.running import text_of
from tests.tuner import simulation
from tests.tuner.timing import without_benchmarks

CENTRES = normal(20, 64)
FLAGS = "--goal latency --fix int8_static --max-drop 1% --runs 2 --warmup 0 --threads 1 --out out"


@pytest.mark.parametrize(("wrong", "samples"), [(0, 12), (0, 299), (3, 900), (40, 2000)])
def test_for_right_or_wrong_samples_the_bound_is_clopper_pearsons(wrong, samples):
    exact = beta.ppf(0.95, wrong + 1, samples - wrong)
    assert Losses.of_count(wrong, samples).bound(0.05) == pytest.approx(exact, rel=0.02)


@pytest.mark.parametrize("draw", [simulation.garbled_lines, simulation.rare_ruin])
def test_the_bound_covers_a_loss_that_is_in_a_few_samples(draw):
    random = np.random.default_rng(0)
    bounds = [Losses(*draw(random, 0.02, 200)).bound(0.05) for _ in range(100)]
    assert np.mean(np.array(bounds) < 0.02) <= 0.05 and np.median(bounds) < 0.05


def test_the_risks_of_a_whole_search_add_up_to_5_percent():
    assert sum(map(risk_after, range(50))) == pytest.approx(0.05)


def test_a_search_seldom_accepts_a_candidate_that_is_over_the_limit():
    """benchmarks/acceptance.py has the full simulation."""
    random = np.random.default_rng(0)
    over = [
        simulation.saved_winner([0.0105] * 4, samples, simulation.flips, random)
        for samples in (12, 100, 600, 2000) * 15
    ]
    assert np.mean(np.array(over) > 0) <= 0.05
    good = [simulation.saved_winner([0.001], 2000, simulation.flips, random) for _ in range(10)]
    assert np.mean(np.array(good) > 0) >= 0.8


@given(st.integers(7, 3000), st.booleans())
def test_the_sets_are_disjoint_and_use_every_sample(count, calibrated):
    dataset = Dataset(range(count))
    sets = [dataset.split(name, calibrated) for name in ("selection", "validation", "test")]
    assert all(sets)
    assert sorted(sum(sets, dataset.calibration * calibrated)) == list(range(count))


def test_the_number_of_samples_that_is_asked_for_is_enough():
    assert len(Dataset(range(samples_to_validate_on(330))).split("validation", True)) >= 330


@pytest.mark.parametrize(("errors", "proven"), [([0.04] * 4, True), ([0.01, 0.01, 0.068], False)])
def test_an_error_that_varies_between_calls_needs_room_under_its_limit(errors, proven):
    quality = Quality((), 0.04, len(errors), lossy=True, call_errors=errors)
    refusal = decide(quality, TuneRequest("latency", max_error=0.05), 0.04).refusal
    assert refusal is (None if proven else Outcome.NOT_PROVEN)


def test_a_lucky_gain_does_not_lower_the_number_of_samples_that_is_asked_for():
    lucky, even = (Losses(np.array(x), np.ones(2)) for x in ([-0.03, -0.01], [0.0, 0.0]))
    assert lucky.samples_needed(0.01, 0.04) >= even.samples_needed(0.01, 0.04) > 300


def test_samples_without_an_answer_raise_the_number_that_is_asked_for():
    score, losses = paired_score("boxes", ("out",), [(1, 1)] * 50, [(1, 1)] * 50, counts=True)
    quality = Quality((), 0.02, 200, score=score, lossy=True, losses=[losses], distinct=200)
    reason = decide(quality, TuneRequest("latency", max_drop=0.01), 0.04).reason
    assert "about 2,300 different" in reason


def classify(rows):
    """Tunes a classifier whose classes lie far apart, so that int8 changes no answer."""
    net = graphs.Net()
    net.add("MatMul", net.input("x", ["batch", 64]), net.constant(CENTRES.T, "f"), name="matmul")
    graphs.save(net.model(), Path("a.onnx"))
    np.savez("data.npz", x=rows)
    assert main(["tune", "a.onnx", "--inputs", "data.npz", "--batch", "4", *FLAGS.split()]) == 0
    return onnxprof.load("out")


def samples(count):
    return CENTRES[np.arange(count) * 7 // 3 % 20] + 0.5 * normal(count, 64, seed=1)


@pytest.mark.e2e
@pytest.mark.usefixtures("no_report")
@without_benchmarks()
@pytest.mark.parametrize("copies", [1, 20])
def test_with_too_few_different_samples_int8_is_offered_and_not_exported(copies, capsys):
    result = classify(np.tile(samples(48), (copies, 1)))
    assert list(result.fixes["status"]) == ["not proven"] and result.best["precision"] == "fp32"
    assert not Path("out/best.onnx").exists()
    printed = capsys.readouterr().out
    assert re.search(r"about 5\d0 different real samples", " ".join(printed.split()))
    (command,) = re.findall(r"^onnxprof (tune --resume out --take \d+)$", printed, re.MULTILINE)
    if copies == 1:
        assert main(command.split()) == 0
        assert "QuantizeLinear" in layers(onnx.load("out/best.onnx")).values()


@pytest.mark.e2e
@pytest.mark.usefixtures("no_report")
@without_benchmarks()
def test_the_test_set_reports_the_loss_and_decides_nothing():
    rows = samples(1024)
    # Rows are split in parts of four. Those of the test set are put halfway between two classes.
    for part in Dataset(range(256), 4).split("test", True):
        for row in range(4 * part, 4 * part + 4):
            a, b = CENTRES[row % 20], CENTRES[(row + 1) % 20]
            middle = (a + b) / 2 + 0.1 * normal(64, seed=row)
            rows[row] = middle - (a - b) * (middle @ (a - b)) / ((a - b) @ (a - b))
    result = classify(rows)
    assert result.best["precision"] == "int8" and result.fixes["quality_drop"][0] == 0
    assert result.best["quality_samples"] == 192 and result.best["quality_drop"] > 0.2
    assert "Validation on 576 of your samples shows with 95% confidence" in text_of(result)
