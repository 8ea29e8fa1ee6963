import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxprof
from onnxprof.cli import main
from onnxprof.profiler.change_points import change_points
from onnxprof.results.storage import encode, read_recording
from tests.running import FIXTURES, text_of


def saved(day, speed=1.0, added=0.0, version=1, edit=lambda document: None):
    """A result of that day. `added` is the share of the latency that its slowest kernel gains."""
    document = json.loads((FIXTURES / "format-1/profile.json").read_text())
    if version == 2:
        document = json.loads(encode(read_recording(FIXTURES / "format-1/profile.json")))
    document["created"] = f"2026-01-{day:02}T12:00:00+00:00"
    document["measurements"] = [measurement] = document["measurements"][:1]
    random = np.random.default_rng(day)
    latency_ms = np.median([ms for turn in measurement["turns"] for ms in turn["calls_ms"]])
    for turn in measurement["turns"]:
        turn["calls_ms"] = [speed * (ms + added * latency_ms) for ms in turn["calls_ms"]]
    slowest = max(measurement["kernels"], key=lambda kernel: sum(kernel["turns_us"]))
    for kernel in measurement["kernels"]:
        more_us = 1e3 * added * latency_ms * (kernel is slowest)
        factor = speed * random.lognormal(0, 0.01)
        kernel["turns_us"] = [factor * (us + more_us) for us in kernel["turns_us"]]
    edit(document)
    (path := Path(f"results/day{day}/profile.json")).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return slowest["layers"][0]


@pytest.mark.e2e
@pytest.mark.parametrize("noise", [0.01, 0.08])
def test_one_step_is_marked_with_its_layer_through_both_formats(noise, capsys):
    speeds = np.random.default_rng(1).lognormal(0, noise, 31)
    speeds[7] *= 1.5
    for day in range(1, 31):
        layer = saved(day, speeds[day], 0.1 * (day >= 18), version=1 + (day > 12))
    assert main("history results --out out --format markdown --export benchmark".split()) == 0
    rows = pd.read_csv("out/history.csv")
    assert list(rows["result"]) == [f"day{day}/profile.json" for day in range(1, 31)]
    (step,) = rows.dropna(subset="step").itertuples()
    assert (step.result, step.step) == ("day18/profile.json", "latency_ms")
    assert json.loads(step.layers) == [layer]
    assert f"The change is in {layer} (+" in capsys.readouterr().out
    latency, memory = json.loads(Path("out/benchmark.json").read_text())
    assert set(latency) == {"name", "unit", "value", "range", "extra"}
    assert latency["value"] == pytest.approx(rows["latency_ms"].iloc[-1])
    assert (latency["unit"], memory["unit"]) == ("ms", "MB")


@given(st.integers(0, 2**16), st.integers(5, 25), st.sampled_from([-0.1, 0.1, 0.5]))
def test_a_step_of_ten_deviations_is_found_where_it_is_and_noise_has_none(seed, at, size):
    values = np.random.default_rng(seed).normal(0, 0.01, 30)
    values[at - 3] += 0.4
    assert not [point for point in change_points(values, 0.04) if point.is_established]
    values[at:] += size
    assert [point.at for point in change_points(values, 0.04) if point.is_established] == [at]


def test_a_step_and_its_revert_are_two_steps():
    values = np.repeat([0, 0.1, 0], [12, 4, 12])
    assert [point.at for point in change_points(values, 0.04)] == [12, 16]


def test_a_machine_that_is_slow_for_a_while_has_no_step():
    for day in range(1, 16):
        saved(day, speed=1.3 if 5 < day < 11 else 1)
    result = onnxprof.history("results")
    assert result.findings == ["No lasting change was found: no rise or fall exceeds the noise."]
    assert "+30% at day6/profile.json, -23% at day11" in text_of(result)


def test_a_newest_failure_is_said_first_and_no_older_figure_stands_in():
    saved(1)
    saved(2, edit=lambda document: document["measurements"][0].update(status="failed", reason="no"))
    result = onnxprof.history("results")
    assert result.findings[0].endswith("the newest result, day2/profile.json, failed: no.")
    assert result.save("out", "benchmark").with_name("benchmark.json").read_text() == "[]"


def test_two_lasting_slowdowns_of_all_layers_are_steps():
    for day in range(12):
        saved(day + 1, speed=1.5 ** (day // 4))
    assert onnxprof.history("results").cases["step"].count() == 2


def test_a_last_outlier_is_only_mentioned():
    for day in range(1, 9):
        saved(day, added=0.5 * (day == 8))
    result = onnxprof.history("results")
    assert "at day8" in result.findings[0] and "not confirmed until 3" in result.findings[0]
    assert result.cases["step"].count() == 0


def test_memory_and_quality_have_steps_too():
    def edit(document, late):
        score = {
            "metric": "top1",
            "outputs": [],
            "before": 1,
            "samples": 9,
            "deviation": 0,
            "step": 1,
        }
        document["measurements"][0] |= {
            "peak_rss_mb": 100 + 50 * late,
            "score": score | {"after": 0.99 - 0.02 * late},
        }

    for day in range(1, 9):
        saved(day, version=2, edit=lambda document, late=day > 4: edit(document, late))
    text = text_of(onnxprof.history("results"))
    assert "quality fell from 0.9900 to 0.9700 at day5" in text
    assert "peak memory rose from 100 MB to 150 MB (+50%) at day5" in text


@pytest.mark.parametrize("differs", ["cpu", "cores", "host"])
def test_machines_are_never_joined(differs):
    def move(document):
        (machine,) = document["machines"].values()
        if differs == "host":
            document["machines"] = {"other": machine}
            document["measurements"][0]["case"]["host"] = "other"
        else:
            machine[differs] *= 2

    for day in range(1, 13):
        saved(day, speed=2, edit=move) if day > 6 else saved(day)
    result = onnxprof.history("results")
    assert result.findings == ["No lasting change was found: no rise or fall exceeds the noise."]
    assert ("--ignore-host" in text_of(result)) == (differs == "host")
    steps = onnxprof.history("results", ignore_host=True).cases["step"].count()
    assert steps == (differs == "host")


@pytest.mark.e2e
def test_every_kind_is_read_once_and_damage_is_named(capsys, request):
    shutil.copytree(FIXTURES, "results")
    shutil.copy("results/format-2/profile.json", "results/copy.JSON")
    Path("results/cut.json").write_bytes(Path("results/copy.JSON").read_bytes()[:500])
    for _ in range(2):
        assert main("history results --out results/out --format json".split()) == 1
        out, errors = capsys.readouterr()
        assert "cut.json is damaged" in errors
        # Drawing the page once is enough.
        request.getfixturevalue("no_report")
    results = {row["result"] for row in json.loads(out)["cases"]}
    assert {"copy.JSON", "format-1/tune.json", "format-2/compare.json"} <= results
    assert "format-2/profile.json" not in results
    assert Path("results/out/earlier/history.csv").is_file()


def test_bad_folders_are_refused(capsys):
    Path("empty").mkdir()
    saved(1)
    Path("empty/benchmark.json").write_text("mine")
    for words, message in [
        ("missing", "is not a folder"),
        ("empty", "holds no saved result"),
        ("results --out empty", "already holds benchmark.json"),
    ]:
        assert main(["history", *words.split()]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.e2e
def test_a_result_notes_its_commit(mlp_file, no_report):
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-qm", "first", "--allow-empty"], check=True)
    onnxprof.compare(mlp_file, opt=["none", "all"], provider="cpu", runs=1, out="results/a")
    (commit,) = onnxprof.history("results").cases["commit"]
    assert subprocess.check_output([*git, "rev-parse", "HEAD"], text=True)[:12] == commit


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("profile.json", b""),
        ("profile.json", b'{"form'),
        ("profile.json", bytes(4096)),
        ("renamed.json", b""),
    ],
    ids=["empty", "cut off", "zeroed", "renamed"],
)
def test_a_result_that_lost_its_beginning_is_named(name, content, capsys):
    saved(1)
    Path("results", name).write_bytes(content)
    assert main("history results --format json".split()) == 1
    assert f"{name} is damaged" in capsys.readouterr().err
