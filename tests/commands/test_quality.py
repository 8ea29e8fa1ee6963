"""`--max-drop`, `--metric` and `--labels` in each command, with the real runtime."""

import re
import wave
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
from matplotlib.image import imread

import onnxprof
from onnxprof.cli import main
from onnxprof.inputs.dataset import Dataset
from tests import graphs
from tests.passes.fixing import layers, normal, run
from tests.running import quick, text_of
from tests.tuner.timing import without_benchmarks

BRIEFLY = {"runs": 1, "warmup": 0, "threads": 1, "provider": "cpu"}
FLAGS = "--runs 1 --warmup 0 --threads 1 --provider cpu --out out".split()
CENTRES = normal(20, 64)


def classifier(scale=1.0, shift=0):
    net = graphs.Net()
    weight = net.constant(scale * np.roll(CENTRES, shift, 0).T, "f")
    net.add("MatMul", net.input("x", ["batch", 64]), weight, name="matmul")
    return net.model()


@pytest.fixture
def labeled():
    labels = np.arange(400) * 7 // 3 % 20
    rows = CENTRES[labels] + 2.5 * normal(400, 64, seed=1)
    np.savez("data.npz", x=rows, Labels=labels)
    for name, model in (
        ("a", classifier()),
        ("louder", classifier(2)),
        ("ruined", classifier(1, 1)),
    ):
        graphs.save(model, Path(f"{name}.onnx"))
    return lambda model, some=...: np.mean((run(model, {"x": rows})[0].argmax(1) == labels)[some])


def coarser_is_faster(case):
    return 5 if "weights_4bit" in case.fixes else 8 if case.fixes else 10


@pytest.mark.e2e
@pytest.mark.usefixtures("no_report")
def test_compare_enforces_a_limit_on_the_accuracy(labeled, capsys):
    flags = ["--inputs", "data.npz", "--labels", "labels", "--max-drop", "1%", *FLAGS]
    assert main(["compare", "a.onnx", "ruined.onnx", *flags]) == 3
    assert "over --max-drop 1%" in capsys.readouterr().err
    (row,) = pd.read_csv("out/comparison.csv").to_dict("records")
    assert (row["metric"], row["quality_samples"], row["within_limits"]) == ("accuracy", 400, False)
    assert (row["quality_before"], row["quality"]) == (
        labeled(classifier()),
        labeled(classifier(1, 1)),
    )
    assert main(["compare", "a.onnx", "louder.onnx", *flags]) == 0
    assert main(["compare", "a.onnx", "louder.onnx", *flags, "--max-error", "0.05"]) == 3


@pytest.mark.e2e
@pytest.mark.usefixtures("no_report")
def test_without_a_limit_compare_still_warns_of_ruined_outputs(labeled):
    ruined, louder = (
        onnxprof.compare("a.onnx", f"{b}.onnx", inputs="data.npz", **BRIEFLY)
        for b in ("ruined", "louder")
    )
    assert ruined.findings[0].startswith("WARNING: the outputs of B are wrong")
    assert "WARNING" not in text_of(louder) and "name it with --labels" in text_of(louder)


@pytest.mark.e2e
@pytest.mark.usefixtures("no_report")
def test_a_precision_is_rated_beside_the_original(labeled):
    cases = quick("a.onnx", inputs="data.npz", precision=["fp32", "int8"], max_drop=0.5).cases
    assert list(cases["metric"].fillna("")) == ["", "top1"] and 0.9 < cases["quality"][1] <= 1
    flags = ["--inputs", "data.npz", "--precision", "int8", "--metric", "values", *FLAGS]
    assert main(["a.onnx", *flags, "--max-drop", "0.01%"]) == 3


@pytest.mark.e2e
@pytest.mark.usefixtures("no_report")
@without_benchmarks(coarser_is_faster)
def test_tune_reports_the_accuracy_on_rows_that_neither_calibrated_nor_chose(labeled):
    asked = {"inputs": "data.npz", "labels": "Labels", "max_drop": 0.05, "goal": "latency"}
    result = onnxprof.tune("a.onnx", fix="int8_static", out="out", **asked, **BRIEFLY)
    # The rows are split in pairs.
    unseen = np.isin(np.arange(400) // 2, Dataset(range(200), 2).split("test", True))
    assert result.best["quality"] == pytest.approx(labeled(onnx.load("out/best.onnx"), unseen))
    assert result.best["quality_before"] == pytest.approx(labeled(classifier(), unseen))
    assert result.best["quality_samples"] == 76 and result.fixes["quality_drop"].notna().all()
    assert "The accuracy of the output" in text_of(result)


@pytest.mark.e2e
@without_benchmarks(coarser_is_faster)
def test_any_point_of_the_pareto_front_can_be_taken(labeled, capsys):
    Path("mine.py").write_text(
        "def closeness(outputs, reference, sample):\n"
        "    print('chatter')\n"
        "    return -abs(outputs[0] - reference[0]).mean() / abs(reference[0]).mean()\n"
    )
    flags = "--goal latency --inputs data.npz --metric mine.py:closeness --max-drop 0.03".split()
    assert main(["tune", "a.onnx", "--fix", "weights_8bit", "weights_4bit", *flags, *FLAGS]) == 0
    printed = capsys.readouterr().out
    assert "chatter" not in printed and "--take NUMBER" in printed
    assert "Pareto front of speed and accuracy" in Path("out/report.html").read_text()
    assert onnxprof.load("out").best["fixes"] == "weights_8bit"
    number = re.search(r"(\d+) +weights_4bit +[\d.]+×", printed)[1]
    assert main(["tune", "--resume", "out", "--take", "99"]) == 2
    assert main(["tune", "--resume", "out", "--take", number]) == 0
    taken = onnxprof.load("out")
    assert taken.best["fixes"] == "weights_4bit" and taken.best["quality_drop"] > 0.03
    assert "over --max-drop" in text_of(taken) and Path("out/earlier/best.onnx").exists()
    assert list(taken.fixes.query("status == 'kept'")["fix"]) == ["weights_4bit"]


def voice():
    """Its sound is noisy by design, and the length of that depends on its first layer."""
    net = graphs.Net()
    x = net.input("x", [1, 64])
    length = net.add("ReduceSum", net.add("Abs", net.dense(x, 64, 64, "duration")), keepdims=0)
    length = net.add("Add", net.add("Mul", length, net.constant(40, "f")), net.constant(4000, "f"))
    steps = net.add("Range", net.constant(0, "f"), length, net.constant(1, "f"))
    sound = net.add("Sin", net.add("Mul", steps, net.constant(0.2, "f")))
    net.add("Add", sound, net.add("RandomNormalLike", sound, scale=0.05))
    onnx.helper.set_model_props(model := net.model(), {"sample_rate": "8000"})
    return model


@pytest.mark.e2e
@pytest.mark.usefixtures("no_report")
@without_benchmarks(coarser_is_faster)
def test_a_random_voice_of_any_length_is_quantized_and_can_be_heard():
    Path("data").mkdir()
    for seed in range(32):
        np.savez(f"data/{seed}.npz", x=normal(1, 64, seed=seed))
    asked = {"fix": "int8_smoothed", "inputs": "data", "goal": "latency", **BRIEFLY}
    result = onnxprof.tune(voice(), max_drop=0.5, out="out", **asked)
    assert layers(onnx.load("out/best.onnx"))["duration"] == "MatMulInteger"
    assert result.best["metric"] == "audio" and "two runs of the original reach" in text_of(result)
    onnxprof.load("out").save("again")
    for name in ("out/before.wav", "again/after.wav"):
        with wave.open(name) as sound:
            assert sound.getframerate() == 8000 and sound.getnframes() > 4000
    assert (
        "only --max-drop can judge"
        in onnxprof.tune(voice(), max_error=0.05, **asked).fixes["reason"][0]
    )


@pytest.mark.e2e
@pytest.mark.usefixtures("no_report")
def test_an_image_is_saved_before_and_after():
    def painter(brightness):
        net = graphs.Net()
        net.add("Mul", net.input("x", [1, 3, 20, 30]), net.constant(brightness, "f"))
        return net.model()

    np.savez("data.npz", x=np.random.default_rng(0).random((1, 3, 20, 30)))
    onnxprof.compare(painter(1), painter(0.5), inputs="data.npz", out="out", **BRIEFLY)
    before, after = (imread(f"out/{side}.png")[..., :3] for side in ("before", "after"))
    assert before.shape == (20, 30, 3) and abs(after - before / 2).max() < 0.01


@pytest.mark.e2e
@pytest.mark.usefixtures("no_report")
def test_too_few_samples_are_told_how_many_would_do(labeled):
    np.savez("few.npz", x=CENTRES)
    result = onnxprof.compare("a.onnx", "louder.onnx", inputs="few.npz", max_drop=0.01, **BRIEFLY)
    assert re.search(
        r"about (390|400|410) samples to show whether the loss is under 1%", text_of(result)
    )


@pytest.mark.e2e
@pytest.mark.usefixtures("no_report")
def test_a_function_can_be_passed_from_python(labeled):
    def right(outputs, _, sample):
        return outputs[0].argmax(1) == sample["Labels"]

    result = onnxprof.compare("a.onnx", "ruined.onnx", inputs="data.npz", metric=right, **BRIEFLY)
    assert result.comparison["quality_before"][0] == labeled(classifier())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-drop 1", "such as 1%"),
        ("--metric top5", "Did you mean top1"),
        ("--metric accuracy", "--labels"),
        ("--metric mine.py", "FILE.py:FUNCTION"),
        ("--metric none.py:f", "does not exist"),
        ("--labels y", "--inputs"),
        ("--inputs data.npz --labels lables", "Did you mean Labels"),
        ("--inputs short.npz --labels y", "5 rows"),
        ("--inputs data.npz --metric masks", "fits none of the outputs"),
    ],
)
def test_mistakes_are_refused(flags, message, labeled, capsys):
    np.savez("short.npz", x=CENTRES, y=np.arange(5))
    assert main(["tune", "a.onnx", *flags.split(), *FLAGS]) == 2
    assert message in " ".join(capsys.readouterr().err.split())
