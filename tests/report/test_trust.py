"""Nothing is dropped in silence, and a figure stands beside whatever qualifies it."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import onnxprof
from onnxprof.bench.number_format import number
from onnxprof.cli import main
from onnxprof.report.icicle import icicle
from onnxprof.report.page import report_html
from onnxprof.report.result import wrap
from onnxprof.results.measurement import Kernel, Sample
from onnxprof.results.tune import TuneRequest, TuneResult
from tests.report import built
from tests.running import FIXTURES, disturbed, recorded, text_of, timed


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.sampled_from(["", "a", "a.b", "a.b.c", "d.e"]), st.floats(1, 1e4)), min_size=1
    )
)
def test_each_box_of_the_icicle_is_the_sum_of_its_parts(rows):
    kernels = [
        Kernel("k", "Add", [us], "cpu", "model", ["k"], ["Add"], module) for module, us in rows
    ]
    waiting = [root := icicle(recorded(replace(timed([1.0]), kernels=kernels))._tables, 0)]
    assert root.time_ms == pytest.approx(sum(us for _, us in rows) / 1e3)
    for part in waiting:
        waiting += part.parts
        assert not part.parts or sum(x.time_ms for x in part.parts) == pytest.approx(part.time_ms)


def test_eight_cases_take_at_most_60_lines_and_verbose_gives_the_rest(
    capsys, monkeypatch, no_report
):
    monkeypatch.setenv("COLUMNS", "100")
    recording = built.with_samples()._recording
    (measured,) = recording.measurements
    cases = [
        replace(measured.case, batch=n, opt=opt) for n in (1, 2, 4, 8) for opt in ("all", "basic")
    ]
    result = wrap(replace(recording, measurements=[replace(measured, case=case) for case in cases]))
    result.save("out")
    main(["report", "out"])
    short = capsys.readouterr().out
    main(["report", "out", "--verbose"])
    whole = capsys.readouterr().out
    assert len(short.splitlines()) <= 60 < len(whole.splitlines())
    parts = (
        "Latency",
        "Time per operator type",
        "Slowest kernels",
        "Peak memory",
        "--verbose adds",
    )
    assert all(part in short for part in parts) and "Scaling with batch" in whole


def test_the_members_of_other_are_named():
    kernels = [Kernel(f"k{i}", f"Type{chr(65 + i)}", [100.0 - i], "cpu") for i in range(15)]
    result = recorded(replace(timed([1.0]), kernels=kernels))
    assert "The other types are TypeI, TypeJ" in text_of(result)
    assert re.search("Other is TypeH.*TypeO", report_html(result._view))


def test_a_limit_is_named_with_its_excess():
    request, result = TuneRequest("latency", max_p95_ms=10), TuneResult(0, nearest_miss=0)
    text = text_of(recorded(timed([12.5] * 20), kind="tune", request=request, result=result))
    assert "The closest (batch 1) is over --max-p95 by 25%." in text


def test_a_ratio_that_differs_from_its_two_times_says_why():
    sides = timed([10, 10, 20], side="A"), timed([11, 22, 22], side="B")
    assert "interleaved timings" in text_of(recorded(*sides, kind="compare", pairs=[(0, 1)]))
    sides = timed([10] * 3, side="A"), timed([11] * 3, side="B")
    assert "interleaved timings" not in text_of(recorded(*sides, kind="compare", pairs=[(0, 1)]))


def test_a_skipped_case_has_its_reason_and_no_note_on_how_it_ran():
    skipped = timed([], batch=2).noting("It ran on a copy.").skipped("too large")
    text = text_of(recorded(timed([1.0]), skipped))
    assert "too large" in text and "ran on a copy" not in text


def test_an_imported_trace_claims_no_peak_rates():
    page = report_html(onnxprof.load(FIXTURES / "traces/cpu-1.32.0-loop.json")._view)
    assert "Peak compute" not in page[page.index("<main>") : page.index("</main>")]


def test_a_number_is_rounded_once():
    assert [number(value) for value in (9.996, 0.99996, 1.2349)] == ["10.0", "1.00", "1.23"]


def test_an_interval_from_two_rounds_is_explained_and_flattens_no_curve():
    result = recorded(timed([3.0, 10.0]), timed([10.0, 10.1], batch=2))
    assert "was timed in only 2 bursts of calls. Raise --budget" in text_of(result)
    assert list(result.cases["latency_high_ms"].notna()) == [False, False]
    assert "no useful 95% interval" in text_of(result)
    assert result.plot.throughput().axes[0].get_ylim()[1] < 3 * result.cases["samples_per_s"].max()
    assert result.plot.latency().axes[0].get_ylim()[1] < 3 * 13
    assert "timed in only" not in text_of(recorded(timed([10.0, 10.0, 10.0])))


def test_kernels_that_miss_a_wholly_disturbed_latency_are_only_a_guide():
    (measured,) = built.with_samples()._recording.measurements
    slow = replace(measured, turns=timed([1e3] * 8).turns, samples=[])
    assert "too few calls were undisturbed to check" in text_of(recorded(disturbed(slow, range(8))))


def test_many_long_labels_get_a_row_each(capsys, no_report):
    kernels = [Kernel("k", "MatMul", [900.0], "cpu")]
    cases = (timed([1.0] * 8, dims=(("sequence_length", size),)) for size in range(10, 18))
    recorded(*(replace(case, kernels=kernels) for case in cases)).save("out")
    main(["report", "out"])
    assert len(re.findall(r"sequence_length=1\d +0\.900\n", capsys.readouterr().out)) == 8


def test_a_rare_slow_sample_counts_by_its_share_of_the_calls():
    measured = timed([1.09] * 8)
    measured = replace(
        measured,
        turns=[replace(turn, samples_ms=[[1.0, 10.0]]) for turn in measured.turns],
        samples=[Sample("usual", "x 1", 0.99), Sample("rare", "x 9", 0.01)],
        kernels=[Kernel("k", "MatMul", [1090.0], "cpu")],
    )
    result = recorded(measured)
    (finding,) = (found for found in result._summary.findings if found.cause == "samples_differ")
    assert finding.affected_ms == pytest.approx(0.09)
    assert "mean, weighted by their calls" in text_of(result)
