"""Load and memory, with the real runtime."""

import runpy
from pathlib import Path

import pandas as pd
import pytest
from msgspec.structs import replace

import onnxprof
from onnxprof.cli import main
from onnxprof.inputs import memory_estimates
from onnxprof.results.measurement import Status
from onnxprof.results.turn import LoadInterval, Turn
from onnxprof.runtime.workers import case_workers
from tests import graphs
from tests.running import BRIEFLY, quick, text_of

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def calls_take_1_ms(monkeypatch):
    """Workers are real, but each turn reports 20 calls of 1 ms and makes none."""

    def time_turn(self, number, restart, start_s, calls):
        case, calls_ms = self.plan.case, [1.0] * 20
        span_s = 20 / (case.rate or 1e3)
        load = LoadInterval([0.0] * 20, calls_ms, span_s, 0.02, [], 1, 1) if case.workers else None
        turn = Turn(number, start_s, calls_ms, restart, load_interval=load)
        turns = [*self.measurement.turns, turn]
        self.measurement = replace(self.measurement, status=Status.OK, turns=turns)

    monkeypatch.setattr(case_workers.CaseWorkers, "time_turn", time_turn)


@pytest.mark.e2e
def test_a_sweep_of_rates_and_an_overloaded_one(mlp_file, capsys, monkeypatch):
    # Which rates a machine can hold depends on its load, so that is decided here.
    monkeypatch.setattr(
        case_workers, "is_overloaded", lambda m, ended: bool(m.turns) and m.case.rate > 1e3
    )
    flags = ["--rate", "400.5", "1000000", "--workers", "2", "--runs", "120", "--threads", "1"]
    assert main([str(graphs.save(graphs.cnn(size=64), mlp_file)), *flags, "--out", "out"]) == 0
    result = onnxprof.load("out")
    held, over = (row for _, row in result.cases.iterrows())
    assert (held["rate"], held["workers"], held["calls"], held["status"]) == (400.5, 2, 120, "ok")
    assert held["latency_ms"] <= held["p95_ms"] <= held["p99_ms"] and held["cpu_cores"] > 0
    assert held["mean_ms"] == pytest.approx(held["waiting_ms"] + held["running_ms"], rel=1e-3)
    assert over["status"] == "overloaded" and over["served_per_s"] > 0
    assert over[["latency_ms", "p95_ms", "p99_ms"]].isna().all()
    assert "overloaded" in capsys.readouterr().out and result.plot.load().axes[0].has_data()


@pytest.mark.e2e
def test_without_a_rate_workers_call_back_to_back():
    row = quick(graphs.mlp(), workers=3, runs=180).cases.iloc[0]
    assert (
        pd.isna(row["rate"])
        and (row["calls"], row["rounds"]) == (180, 2)
        and row["served_per_s"] > 0
    )


@pytest.mark.e2e
def test_capacity_is_a_rate_that_was_held(mlp_file, calls_take_1_ms):
    options = {"goal": "capacity", "provider": "cpu", "threads": 1, "opt": "all", "workers": 1}
    result = onnxprof.tune(mlp_file, max_p99_ms=10, budget=600, out="out", **options)
    missed = onnxprof.tune(mlp_file, max_p99_ms=0.5, budget=600, **options)
    assert 100 < result.best["rate"] < 1000 and result.best["p99_ms"] == 1
    assert runpy.run_path("out/best.py")["WORKERS"] == 1
    assert missed.best is None and "The closest (" in text_of(missed)


@pytest.mark.parametrize(
    "flags",
    [
        "--goal capacity",
        "--max-p99 5ms",
        "--rate 5",
        "--goal capacity --max-p99 5 --runs 9",
        "--max-memory 2TB",
    ],
)
def test_flags_that_do_not_fit_are_refused(flags, mlp_file):
    assert main(["tune", str(mlp_file), *flags.split()]) == 2


def skipping():
    net = graphs.Net()
    skip = net.add("Sin", net.input("x", ["batch", 1000]), name="early")
    x = net.add("Reshape", net.add("Cos", skip, name="middle"), net.constant([0, -1]))
    x = net.add("Concat", skip, net.add("Sin", x, name="late"), name="join", axis=1)
    net.add("ReduceSum", x, net.constant([1]), name="sum")
    return net.model()


@pytest.mark.e2e
def test_what_is_alive_during_each_kernel_and_at_the_peak():
    result = quick(skipping(), batch=[1, 3])
    # In thousands of floats: the first result, then two, a view, three, and two with their join.
    live = result.kernels["live_mb"][:5] * 1e6 / 4000
    assert list(live.round(6)) == [1, 2, 2, 3, 4]
    assert list(result.cases["activations_mb"]) == [0.016, 0.048]
    tensors = result.tensors[:3].set_index("layer")
    assert dict(tensors["bytes"]) == {"join": 8000, "early": 4000, "late": 4000}
    assert list(tensors.loc["early", ["tensor", "read_by", "held_over"]]) == ["sin0_out", "join", 2]
    text = text_of(result)
    assert (
        "A skip connection holds sin0_out" in text and "grow by 0.0160 MB for each sample" in text
    )
    assert result.plot.memory().axes[0].has_data()
    row = result.cases.iloc[0]
    assert 0 < row["runtime_mb"] <= row["peak_rss_mb"] and row["weights_mb"] == 24e-6


@pytest.mark.e2e
def test_a_loops_body_is_counted_once():
    assert 0 < quick(graphs.looping(turns=50)).cases["activations_mb"][0] <= 3 * 4 * 64 * 4 / 1e6


@pytest.mark.e2e
def test_what_cannot_fit_is_refused_with_the_estimate(monkeypatch):
    monkeypatch.setattr(memory_estimates, "available_bytes", lambda: 150_000)
    cases = quick(graphs.mlp(), batch=[1, 2000], precision=["fp32", "int8"]).cases
    assert list(cases["status"]) == ["ok", "skipped", "skipped", "skipped"]
    assert "weights and activations would need about" in cases["reason"][1]
    assert "converting it would need about" in cases["reason"][2]


@pytest.mark.e2e
def test_max_memory_is_a_limit_like_the_others(mlp_file, capsys, calls_take_1_ms):
    flags = ["tune", str(mlp_file), *BRIEFLY, "--opt", "all", "--goal", "latency", "--out", "out"]
    assert main([*flags, "--max-memory", "1MB"]) == 3
    assert "at most 1 MB" in capsys.readouterr().out and not Path("out/best.py").exists()
    assert main([*flags, "--max-memory", "4GiB"]) == 0
