"""What a profile shows by default, and in which words."""

import pandas as pd
import pytest
from msgspec.structs import replace

from onnxprof.profiler.caveats import MODEL_CHECKS, case_caveats, method_notes
from onnxprof.profiler.comparison import comparison_table
from onnxprof.profiler.kernel_rows import kind_text
from onnxprof.profiler.tables import Tables
from onnxprof.report import terminal
from onnxprof.report.breakdowns import kind_table
from onnxprof.report.case_tables import latency_table
from onnxprof.report.plots import case_index
from onnxprof.report.summary import conditions
from onnxprof.results.measurement import Kernel
from onnxprof.results.recording import Peak
from onnxprof.results.score import Score
from onnxprof.results.turn import LoadInterval, Turn
from tests.running import recorded, text_of, timed

PEAKS = [Peak("", "cpu", 1, {"fp32": 100}, 10)]


def with_conv(ms, batch=1, op="Conv", fields=None, **case):
    kernel = Kernel("c", op, [1e3 * ms] * 4, "cpu", "model", ["c"], [op], **(fields or {}))
    measurement = timed([ms] * 12, batch, provider="cpu", threads=1, **case)
    return replace(measurement, kernels=[kernel], timing="host")


def tables_of(*measurements, **fields):
    return Tables(recorded(*measurements, **fields)._recording)


def default_output(result, width=100):
    return terminal.plain_text(terminal.at_a_glance(result._summary, width), width)


def test_the_optimization_level_is_a_condition_only_if_it_is_not_the_default():
    assert conditions(tables_of(timed([1.0], opt="all"))) == "batch 1"
    assert conditions(tables_of(timed([1.0], opt="none"))) == "graph optimization none, batch 1"


def test_a_swept_level_is_spelled_out_for_readers_and_not_for_programs():
    result = recorded(with_conv(10, opt="all"), with_conv(20, opt="none"))
    assert "With graph optimization none, the model is 2.00×" in text_of(result)
    assert "opt all" not in text_of(result) and "opt none" not in text_of(result)
    assert result.cases["case"][1] == "model, cpu, 1 thread, opt none, batch 1"
    for name in ("graph optimization none", "opt none", result.cases["case"][1]):
        assert case_index(result._tables, name) == 1


def test_csv_files_keep_the_short_name_of_a_level():
    levels = ("all", "none")
    sweep = recorded(*(with_conv(10 * n, n, opt=opt) for opt in levels for n in (1, 2, 4)))
    assert {name.rpartition(", ")[2] for name in sweep.scaling["series"]} == {"opt all", "opt none"}
    sides = [timed([10] * 12, opt=opt, side=side) for opt in levels for side in "AB"]
    compared = tables_of(*sides, kind="compare", pairs=[(0, 1), (2, 3)])
    assert list(comparison_table(compared)["pair"]) == ["opt all", "opt none"]


def dominant_cases(*measurements):
    findings = recorded(*measurements)._summary.findings
    return [finding.where for finding in findings if finding.cause == "dominant"]


def test_a_finding_is_about_the_smallest_batch_or_rate_that_has_it():
    assert dominant_cases(with_conv(160, 16), with_conv(10, 1), with_conv(20, 2)) == ["batch 1"]
    assert dominant_cases(timed([10] * 12), with_conv(160, 16), with_conv(20, 2))[0].endswith(" 2")
    interval = LoadInterval([0.0] * 100, [10.0] * 100, 1, 0.2, back_to_back_ms=10)
    turns = [Turn(0, 0, [10.0] * 100, load_interval=interval)]
    loaded = [with_conv(ms, workers=1, rate=rate) for ms, rate in ((11, 40), (10, 10))]
    assert dominant_cases(*(replace(m, turns=turns) for m in loaded)) == ["10 calls/s"]


def test_batching_is_reported_where_it_matters_most_whichever_batch_is_best():
    times = {"cpu": (1, 2, 20), "cuda": (10, 11, 12)}
    cases = [
        timed([ms] * 12, batch, provider=provider)
        for provider, own in times.items()
        for ms, batch in zip(own, (1, 2, 16), strict=True)
    ]
    findings = recorded(*cases)._summary.findings
    assert [finding.where for finding in findings if finding.cause == "batching"] == ["cuda"]


def test_dense_convolutions_are_only_told_apart_from_others_that_matter():
    for share, name in ((0.02, "convolutions"), (0.3, "standard convolutions")):
        kernels = pd.DataFrame({"kind": ["dense conv", "depthwise conv"], "share": [0.6, share]})
        assert kind_text("dense conv", kernels) == name


def test_a_legend_explains_only_the_columns_that_are_shown():
    few = latency_table(tables_of(timed([10.0] * 12)), "Latency", [0])
    assert "median" in few.legend
    assert not any(word in few.legend for word in ("p95", "memory", "error", "top-1", "loss"))
    many = replace(timed([10.0] * 30), peak_rss_mb=90, output_error=0.01)
    legend = latency_table(tables_of(many), "Latency", [0]).legend
    assert all(word in legend for word in ("p95", "memory", "error")) and "top-1" not in legend
    assert "peak" not in kind_table(tables_of(with_conv(10)), 0).legend


@pytest.mark.parametrize("samples", [0, 50])
def test_a_sweep_of_precisions_fits_one_table_and_marks_random_inputs_once(samples):
    score = Score("top1", ("y",), 1, 0.98, samples or 1, 0.1, 1)
    errors = {"output_error": 0.033, "cosine": 0.999, "top1": 0.98, "score": score}
    cases = [
        replace(
            timed([ms / threads] * 30, precision=precision, threads=threads),
            load_ms=190,
            peak_rss_mb=220,
            **(errors | {"error_samples": samples} if precision == "int8" else {}),
        )
        for precision, ms in (("fp32", 40), ("int8", 20))
        for threads in (1, 2)
    ]
    table = default_output(recorded(*cases)).partition("\nLatency\n")[2]
    assert table.count("configuration") == 1 and table.count("0.033") == 2
    assert table.count("on random inputs") == (samples == 0)
    assert ("2%" in table) == (samples > 0)


def test_notes_on_the_method_need_verbose():
    measurement = with_conv(10).noting("Pass more data.").noting_method("It was timed so.")
    result = recorded(measurement, with_conv(20, 2))
    assert "batch 1: Pass more data." in default_output(result)
    assert "timed so" not in default_output(result)
    assert "Method - batch 1: It was timed so." in text_of(result)
    assert case_caveats(Tables(result._recording), 0, MODEL_CHECKS) == ["Pass more data."]


def test_groups_and_paired_ratios_are_notes_on_the_method():
    assert method_notes(tables_of(timed([10] * 12), timed([20] * 12, 2))) == []
    (note,) = method_notes(tables_of(timed([10] * 12), timed([20] * 12, 2, group=1)))
    assert note.startswith("Configurations were interleaved only within these groups")
    one, two = timed([20, 30, 40] * 8, threads=1), timed([10, 18, 20] * 8, threads=2)
    (note,) = method_notes(tables_of(one, two))
    assert "pairs of interleaved timings" in note
    assert "interleaved" not in default_output(recorded(one, two))


@pytest.mark.parametrize(("ms", "exceeds_peak"), [(0.95, True), (1.1, False)])
def test_a_model_that_beats_the_peak_is_told_how_that_was_measured(ms, exceeds_peak):
    # 100 MFLOP take 1 ms at this peak.
    measurement = with_conv(ms, fields={"flops": 100_000_000, "macs": 50_000_000})
    result = recorded(measurement, peaks=PEAKS)
    assert ("two test kernels" in text_of(result)) == exceeds_peak
    assert "two test kernels" not in default_output(result)


def test_a_crowded_summary_drops_the_table_of_kinds_before_the_slowest_layers(monkeypatch):
    ops = ("Conv", "Softmax", "Transpose", "Relu", "MaxPool")
    kernels = [Kernel(op, op, [2e3] * 4, "cpu", "model", [f"my_{op}"], [op]) for op in ops]
    result = recorded(replace(with_conv(10), kernels=kernels))
    roomy = default_output(result)
    monkeypatch.setattr(terminal, "MAX_LINES", len(roomy.splitlines()) - 4)
    types, _, layers = default_output(result).partition("Slowest kernels")
    assert "Time by kind" in roomy and "Time by kind" not in types
    assert "Time per operator type" in types and layers.count("my_") == 3
