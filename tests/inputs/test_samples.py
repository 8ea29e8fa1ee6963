import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import onnxprof
from onnxprof.bench.planners import input_resolution
from onnxprof.errors import InputError
from onnxprof.inputs.samples import timed_weights
from onnxprof.inputs.sources.file_names import name_of
from onnxprof.runtime.output_error import agreement
from onnxprof.text import named
from tests import graphs
from tests.inputs.shortcuts import first_guess, read_samples, sources_of
from tests.running import quick, recorded, text_of

RANDOM = np.random.default_rng(0)


def by_length():
    net = graphs.Net()
    net.add("Relu", net.dense(net.input("x", ["batch", "length", 256]), 256, 256, "dense"))
    return net.model()


def folder_of(lengths):
    Path("data").mkdir()
    for index, length in enumerate(lengths):
        np.savez(f"data/{index}.npz", x=RANDOM.standard_normal((1, length, 256)))
    return "data"


def with_last_sample_slow(measurement):
    """Replace the real times by ones in which the MatMul makes the last sample the slowest."""
    samples = [replace(sample, weight=1 / 11) for sample in measurement.samples]
    times = [1.0] * 10 + [12.0]
    turns = [
        replace(t, calls_ms=[2.0], samples_ms=[times], disturbed=[]) for t in measurement.turns
    ]
    kernels = [
        replace(kernel, extremes_us=(400, 11_000 if "dense" in kernel.layers else 500))
        for kernel in measurement.kernels
    ]
    return replace(measurement, samples=samples, turns=turns, kernels=kernels, extremes=(0, 10))


@pytest.mark.e2e
def test_a_folder_shows_each_sample_and_the_layer_behind_the_slowest():
    result = quick(by_length(), inputs=folder_of([1] * 10 + [2048]), runs=8)
    assert result.samples["sample"].tolist() == [f"{index}.npz" for index in range(11)]
    assert result.samples["shapes"].tolist()[-2:] == ["x 1×1×256", "x 1×2048×256"]
    assert (result.cases["samples"][0], result.cases["macs"].isna()[0]) == (11, True)
    (measurement,) = result._recording.measurements
    assert all(kernel.extremes_us for kernel in measurement.kernels)
    text = text_of(recorded(with_last_sample_slow(measurement)))
    assert "(10.npz, x 1×2048×256)" in text and "the largest increase in dense" in text


def test_samples_in_subfolders_are_read_too():
    Path(folder_of([1, 2]), "cats").mkdir()
    Path("data/1.npz").rename("data/cats/1.npz")
    assert [sample.name for sample in read_samples(by_length(), "data")] == ["0.npz", "cats/1.npz"]


def test_every_test_data_set_is_read():
    for index, length in enumerate([3, 5]):
        Path(f"zoo/test_data_set_{index}").mkdir(parents=True)
        tensor = onnx.numpy_helper.from_array(np.ones((1, length, 256), "f"))
        Path(f"zoo/test_data_set_{index}/input_0.pb").write_bytes(tensor.SerializeToString())
    shapes = [sample.arrays["x"].shape for sample in read_samples(by_length(), "zoo")]
    assert shapes == [(1, 3, 256), (1, 5, 256)]


@pytest.mark.e2e
def test_all_the_rows_of_a_file_are_run_at_each_batch_and_tune_runs_them_as_given(monkeypatch):
    np.savez("rows.npz", x=RANDOM.standard_normal((5, 2, 256)))
    samples = quick(by_length(), inputs="rows.npz", batch=[1, 2]).samples["sample"].tolist()
    assert [name[8:] for name in samples] == "[0] [1] [2] [3] [4] [0:2] [2:4] [4]".split()
    narrow = {"provider": "cpu", "threads": 1, "fix": "no_arena", "runs": 2}
    tuned = onnxprof.tune(by_length(), inputs="rows.npz", goal="latency", **narrow)
    assert set(tuned.cases["batch"]) == {5}
    monkeypatch.setattr(input_resolution, "MAX_CALL_BYTES", 10_000)
    assert "too many for one call" in text_of(quick(by_length(), inputs="rows.npz"))
    Path("recorded").mkdir()
    Path("rows.npz").rename("recorded/1.npz")
    Path("recorded/onnxprof-counts.json").write_text('{"1.npz": 1}')
    assert quick(by_length(), inputs="recorded").cases["batch"].tolist() == [5]


@pytest.mark.e2e
@pytest.mark.parametrize(("recipe", "checked"), [("static", 4), ("dynamic", 7)])
def test_the_error_covers_every_sample_that_did_not_calibrate(recipe, checked):
    options = {"inputs": folder_of(range(1, 8)), "precision": "int8", "int8_recipe": recipe}
    row = quick(by_length(), **options).cases.iloc[0]
    assert row["error_samples"] == checked
    assert 0.99 < row["cosine"] < 1 and 0 < row["output_error"] < 0.2


@pytest.mark.e2e
def test_a_sample_that_does_not_fit_is_named():
    folder_of([1, 2])
    np.savez("data/odd.npz", x=np.ones((1, 2, 7)))
    with pytest.raises(InputError, match=r"odd\.npz.*\[1, 2, 7\]"):
        quick(by_length(), inputs="data")


def test_agreement_by_hand():
    expected, actual = np.array([[3.0, 4], [1, 0]]), np.array([[4.0, 3], [1, 0]])
    found = agreement(
        [({"logits": a[None]}, {"logits": e[None]}) for a, e in zip(actual, expected, strict=True)]
    )
    # The differences are (1, -1) and 0, and the first pair's cosine is 24 / 25.
    assert (found.error, found.cosine, found.top1) == pytest.approx(((2 / 26) ** 0.5, 0.98, 0.5))
    assert agreement([({"embedding": actual}, {"embedding": expected})]).top1 is None
    assert agreement([({"y": actual[:1]}, {"y": expected})]) is None


@given(st.lists(st.tuples(st.floats(0.1, 10), st.floats(1, 100)), min_size=1), st.integers(6, 20))
def test_the_timed_samples_stand_for_all_and_include_both_extremes(pairs, most):
    weights, costs = map(np.array, zip(*pairs, strict=True))
    shares = np.array(timed_weights(weights, costs, most))
    assert shares.sum() == pytest.approx(1) and np.count_nonzero(shares) <= most
    assert (costs[shares > 0].min(), costs[shares > 0].max()) == (costs.min(), costs.max())


def image_model():
    net = graphs.Net()
    net.conv(net.input("grayscale_image", ["batch", 1, "height", "width"]), 1, 2)
    return net.model()


@pytest.mark.e2e
def test_a_guessed_size_is_warned_of():
    text = text_of(quick(image_model()))
    assert "had to guess: height=224, width=224" in text and "random normal" in text


def test_sizes_come_from_the_metadata_or_the_config_and_are_then_no_guess():
    model = image_model()
    graphs.save(model, Path("a/m.onnx"))
    assert first_guess("a/m.onnx")[0].guessed == ("height=224", "width=224")
    Path("a/preprocessor_config.json").write_text(json.dumps({"size": {"height": 48, "width": 80}}))
    (image,) = first_guess("a/m.onnx")
    assert (image.shape, image.guessed) == ([1, 1, 48, 80], ())
    onnx.helper.set_model_props(model, {"imgsz": "[96, 96]"})
    assert first_guess(model)[0].shape == [1, 1, 96, 96]


def test_a_folder_stands_for_its_models_and_model_onnx_is_named_after_its_own():
    for path in ("zoo/det/model.onnx", "zoo/rec/model.onnx"):
        graphs.save(graphs.mlp(), Path(path))
    assert [source.name for source in sources_of("zoo")] == ["det", "rec"]
    assert name_of(Path("models--a--mini/snapshots/0f/onnx/model.onnx")) == "mini"
    with pytest.raises(InputError, match="holds 2 models"):
        onnxprof.tune("zoo")


def test_patterns_match_whole_words():
    assert named("noiseScale", "scale") and named("length_scale.1", "scale")
    assert not named("grayscale_image", "scale")
