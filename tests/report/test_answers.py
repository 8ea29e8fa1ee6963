"""Each result states its own answer, in words that cannot be misread."""

import errno
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from msgspec.structs import replace

import onnxprof
from onnxprof.bench.number_format import drop_text
from onnxprof.cli import main
from onnxprof.profiler.diagnostic import Finding
from onnxprof.report import terminal
from onnxprof.report.result import wrap
from onnxprof.report.summary import Summary
from onnxprof.results.measurement import Sample
from onnxprof.results.score import Score
from onnxprof.results.tune import Change, Outcome, Trial
from onnxprof.results.turn import LoadInterval, Turn
from tests import graphs
from tests.running import FIXTURES, quick, recorded, text_of, timed

TUNE = "--fix int8_dynamic --max-error 0.5 --goal latency --provider cpu --threads 1 --runs 2"


def test_the_highest_sustained_rate_is_a_headline():
    interval = LoadInterval([0.0] * 100, [2.0] * 100, 1, 0.2, back_to_back_ms=2)
    turns = [Turn(0, 0, [2.0] * 100, load_interval=interval)]
    held = [replace(timed([], workers=1, rate=rate), turns=turns) for rate in (50, 100)]
    over = replace(timed([], workers=1, rate=1500), overload=[interval])
    assert recorded(*held, over).findings[0] == (
        "The highest tested rate that the model sustains is 100 calls a second, with a p99 latency "
        "of 2.00 ms. At 1,500 calls a second it is overloaded, and serves only 100."
    )


def test_operators_have_a_total_for_each_type():
    result = onnxprof.load(FIXTURES / "format-2/ops.json")
    recording = result._recording
    twice = recorded(*recording.measurements * 2, kind="ops", machines=recording.machines)
    totals = twice._summary.overview[0]
    assert totals.title == "Total for each data type"
    summed = sum(float(row[-1]) for row in totals.rows)
    assert summed == pytest.approx(
        twice.ops["time_ms"] @ twice.ops["layers"].str.len().clip(lower=1), rel=0.01
    )


def with_samples(passes, shapes):
    turns = [Turn(i, i, [np.mean(times)], samples_ms=[times]) for i, times in enumerate(passes)]
    samples = [Sample(f"s{place}", shape, 0.5) for place, shape in enumerate(shapes)]
    return text_of(recorded(replace(timed([]), turns=turns, samples=samples)))


def test_the_mean_of_the_samples_is_their_mean():
    text = with_samples([[1.0, 9.0], [2.0, 4.0], [6.0, 4.0]], ["x 1", "x 2"])
    assert "the mean of all 2 is 3.00 ms" in text


def test_no_slowest_sample_has_its_reason():
    text = with_samples([[1.0, 1.1], [1.1, 1.0], [1.0, 1.0]], ["x 1", "x 1"])
    assert "No sample is named the slowest: all 2 have one shape" in text


def test_a_caffe2_log_has_means():
    text = text_of(recorded(timed([5.0]), measured_by="caffe2"))
    assert "ms is the mean time of a call" in text and "median" not in text


def test_ratios_say_whether_they_are_times_or_speeds():
    texts = [
        text_of(onnxprof.load(FIXTURES / f"format-2/{x}.json")) for x in ("compare", "tune-trials")
    ]
    assert "B / A" not in texts[0] and "time" in texts[0] and "speed-up" in texts[1]


@pytest.mark.parametrize("width", [30, 60, 100])
def test_no_line_ends_inside_a_command_or_a_quoted_path(width):
    path = "'/my models/a very long folder name/with many spaces in it/model one.onnx'"
    command = f"onnxprof tune {path} --goal latency --max-error 0.05"
    finding = Finding(1, "It's slow.", command=command)
    summary = Summary("m", "", findings=[finding], notes=[f"The model's at {path}, isn't it?"])
    lines = terminal.plain_text(summary, width).splitlines()
    assert command in map(str.strip, lines)
    assert sum(path in line for line in lines) == 2


@pytest.mark.e2e
def test_the_printed_code_runs_from_any_folder(mlp_file, capsys, monkeypatch):
    assert main(["tune", str(mlp_file), *TUNE.split(), "--out", "a b"]) == 0
    (code,) = re.findall(
        r"^import onnxruntime.*?^session = .*?$", capsys.readouterr().out, re.M | re.S
    )
    assert "a b/best.onnx" in code and "a b/best.onnx" in Path("a b/report.html").read_text()
    monkeypatch.chdir("/")
    exec(code, names := {})
    assert names["session"].get_inputs()[0].name == "x"


@pytest.mark.e2e
@pytest.mark.usefixtures("no_report")
def test_a_full_disk_loses_no_winner_and_leaves_no_code_without_it(mlp_file, capsys, monkeypatch):
    copy = shutil.copyfile

    def full(source, target, **more):
        if Path(target).parent.name == "out":
            raise OSError(errno.ENOSPC, "No space left on device", str(source))
        return copy(source, target, **more)

    monkeypatch.setattr(shutil, "copyfile", full)
    assert main(["tune", str(mlp_file), *TUNE.split(), "--out", "out"]) == 1
    (kept,) = re.findall(
        r"error: out/best\.onnx: No space.*Instead, (\S+) holds", capsys.readouterr().err
    )
    assert onnx.load(f"{kept}/best.onnx").graph.node and Path(kept, "best.py").is_file()
    shutil.rmtree(kept)
    assert main(["report", "out", "--out", "out"]) == 0
    assert not Path("out/best.py").exists()


@pytest.mark.e2e
def test_a_zipmap_model_is_not_called_invalid():
    net = graphs.Net()
    scores = net.add("Softmax", net.input("x", ["batch", 2]))
    net.add("ZipMap", scores, domain="ai.onnx.ml", classlabels_int64s=[0, 1])
    model = net.model()
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    model.graph.output[0].ClearField("type")
    text = text_of(quick(model))
    assert "no fault of your model" in text and "invalid" not in text


@pytest.mark.parametrize(
    ("drop", "text"), [(5.2e-7, "0.000052%"), (0.00964, "0.96%"), (0.1, "10%"), (-0.175, "-17.5%")]
)
def test_a_drop_is_written_without_an_exponent(drop, text):
    assert drop_text(drop) == text


@pytest.mark.parametrize(("kept_ratio", "said"), [(0.8, "near was 2.00× as fast"), (0.1, "")])
def test_a_program_is_told_of_the_faster_change_that_lost_least(kept_ratio, said):
    def trial(name, status, ratio, after):
        change, score = Change(name, name), Score("top1", ("y",), 1.0, after, 100, 0.1, 1.0)
        known = {"candidate": (change,), "score": score}
        return Trial(change, status, "it loses too much", ratio=ratio, **known)

    trials = [
        trial("near", Outcome.OVER_LIMIT, 0.5, 0.98),
        trial("far", Outcome.OVER_LIMIT, 0.25, 0.5),
        trial("exact", Outcome.KEPT, kept_ratio, 1.0),
    ]
    recording = onnxprof.load(FIXTURES / "format-2/tune_program.json")._recording
    first = recording.searches[0]
    searches = [replace(first, log=trials)]
    text = text_of(wrap(replace(recording, searches=searches)))
    named = re.findall(r": (\w+ was \S+ as fast) in short trials, and was left out: it loses", text)
    assert " ".join(named) == said
