"""`tune` for one model, from its options to the files that it exports."""

import json
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

import onnxprof
from onnxprof.cli import main
from onnxprof.errors import InputError
from onnxprof.report.result import wrap
from onnxprof.results.storage import read_recording
from onnxprof.results.tune import Outcome
from onnxprof.results.turn import Turn
from onnxprof.tuner.policy import POLICY
from tests import graphs
from tests.running import FIXTURES
from tests.tuner.timing import faster_with, injected_times, without_benchmarks

pytestmark = pytest.mark.usefixtures("no_report")
PINNED = {"provider": "cpu", "threads": 1, "opt": "all"}
NARROW = PINNED | {"runs": 6}


@pytest.fixture(scope="module")
def default_search(tmp_path_factory):
    """Search under the default budget, with a loss, and a clear gain that is noisy at first."""
    folder, noisy = tmp_path_factory.mktemp("default"), []

    def noise(workers, turn):
        if not noisy and "no_arena" in workers.plan.case.fixes:
            noisy.append(workers)
        # At first its times straddle those of the best so far.
        return (1.4, 3)[turn.round % 2] if workers in noisy else 1

    model = graphs.save(graphs.mlp(), folder / "mlp.onnx")
    with injected_times(faster_with("no_arena"), noise) as turns:
        result = onnxprof.tune(model, goal="latency", out=folder / "out", **PINNED)
    return result, read_recording(folder / "out"), folder / "out", turns


@pytest.mark.e2e
def test_by_default_the_faster_candidate_is_exported(default_search):
    result, recording, out, _ = default_search
    assert result.best["fixes"] == "no_arena" and not recording.result.unconfirmed
    assert "enable_cpu_mem_arena = False" in (out / "best.py").read_text()
    assert not any(trial.out_of_time for trial in recording.trials)


@pytest.mark.e2e
def test_by_default_an_inconclusive_trial_is_repeated_and_stops_once_it_is_clear(default_search):
    first, second = (t for t in default_search[1].trials if t.name == "no_arena" and not t.short)
    assert (first.status, len(first.turns)) == (Outcome.INCONCLUSIVE, POLICY.most_rounds)
    assert (second.status, second.ratio) == (Outcome.KEPT, pytest.approx(0.5))
    assert len(second.turns) == len(second.best_turns) == POLICY.least_rounds


@pytest.mark.e2e
def test_by_default_a_slower_candidate_gets_no_worker_of_its_own(default_search):
    _, recording, _, turns = default_search
    (trial,) = (trial for trial in recording.trials if trial.name == "no_memory_pattern")
    assert (trial.status, trial.short, trial.ratio) == (Outcome.NO_GAIN, True, pytest.approx(2))
    assert not any("no_memory_pattern" in workers.plan.case.fixes for workers in turns)


@pytest.mark.e2e
def test_by_default_the_winner_is_confirmed_in_new_workers(default_search):
    _, recording, _, turns = default_search
    final = [recording.measurements[i] for i in (recording.result.default, recording.result.best)]
    count = sum(len(measurement.turns) for measurement in final)
    confirming, searching = set(turns[-count:]), set(turns[:-count])
    assert len(confirming) == 2 and confirming.isdisjoint(searching)
    for measurement in final:
        assert len({turn.restart for turn in measurement.turns}) >= 2


@pytest.mark.e2e
def test_the_winner_is_saved_with_code_that_runs_it(monkeypatch):
    # A call takes as long at any batch size.
    with without_benchmarks(faster_with()):
        result = onnxprof.tune(graphs.mlp(width=8, rows=1), batch=[1, 256], out="out", **NARROW)
    assert json.loads(Path("out/best.json").read_text()) == result.best
    assert (result.best["batch"], set(result.cases["precision"])) == (256, {"fp32"})
    assert result.findings[0].startswith("The model now has 256× the throughput, at batch 256")
    monkeypatch.chdir("out")
    names = {}
    exec(result.best["python"], names)
    (output,) = names["session"].run(None, {"x": np.ones((names["batch"], 8), np.float32)})
    assert output.shape == (256, 8)


@pytest.mark.e2e
@without_benchmarks()
def test_a_precision_over_the_error_limit_is_tried_and_cannot_win():
    result = onnxprof.tune(graphs.mlp(), fix="int8_dynamic", max_error=1e-6, **NARROW)
    assert list(result.fixes["status"]) == ["over the error limit"]
    assert set(result.cases["precision"]) == {"fp32", "int8"}
    assert result.best["precision"] == "fp32"


@pytest.mark.e2e
@without_benchmarks()
def test_limits_that_nothing_meets_exit_3_with_the_nearest_miss(mlp_file, capsys):
    options = "--max-p95 0.001us --provider cpu --threads 1 --runs 6 --fix no_arena --out out"
    assert main(["tune", str(mlp_file), *options.split()]) == 3
    assert "The closest (cpu" in capsys.readouterr().out
    assert not Path("out/best.json").exists()


@pytest.mark.e2e
def test_a_search_needs_one_workload_and_leave_to_change_precision():
    with pytest.raises(InputError, match="--max-error"):
        onnxprof.tune(graphs.mlp(), precision="int8")
    with pytest.raises(InputError, match="--dim sequence_length=N"):
        onnxprof.tune(graphs.decoder())


@pytest.mark.e2e
@without_benchmarks()
def test_the_winning_model_stays_with_its_result(capsys):
    onnxprof.tune(
        graphs.mlp(width=8, rows=1), batch=[1, 2, 4, 8, 16], budget=0.01, out="out", **NARROW
    )
    assert main(["report", "out/profile.json", "--out", "out", "--verbose"]) == 0
    assert "Batches from 2 up were not tried" in capsys.readouterr().out
    for folder in ("out", "copy"):
        onnxprof.load("out").save(folder)
        assert Path(folder, "best.onnx").is_file()
    assert main(["out/best.onnx", "--out", "out"]) == 2
    assert not Path("out/earlier").exists()


def test_a_faster_setting_that_only_its_error_ruled_out_is_named():
    recording = read_recording(FIXTURES / "format-1" / "tune.json")
    index = next(i for i, m in enumerate(recording.measurements) if m.case.precision == "int8")
    recording.conclude(best=recording.result.default)
    recording.request = replace(recording.request, max_error=1e-9)
    turns = [Turn(0, 0.0, [1e-6])]
    recording.measurements[index] = replace(recording.measurements[index], turns=turns)
    rows = wrap(recording)._summary.details[-1].rows
    assert ("int8, graph optimization all, batch 1", "far over --max-error") in [
        (row[0], row[-1]) for row in rows
    ]


@pytest.mark.e2e
@without_benchmarks()
def test_a_precision_whose_outputs_change_shape_cannot_win():
    net = graphs.Net()
    x = net.dense(net.input("x", [1, 512]), 512, 512)
    net.add("NonZero", net.add("Relu", net.add("Sin", net.add("Mul", x, net.constant(1e4, "f")))))
    model = net.model(kinds=[graphs.INT64])
    result = onnxprof.tune(model, goal="latency", fix="int8_dynamic", max_error=9, **NARROW)
    assert "other shapes" in result.fixes.set_index("fix").loc["int8_dynamic", "reason"]
    assert result.best["precision"] == "fp32"
