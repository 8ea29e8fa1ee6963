"""Nothing is dropped in silence, and a figure stands beside whatever qualifies it."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import onnxprof
from onnxprof.analysis.wording import number
from onnxprof.cli import main
from onnxprof.report.icicle import icicle
from onnxprof.report.page import report_html
from onnxprof.results.recording import Kernel, Search
from tests import graphs
from tests.running import FIXTURES, quick, recorded, text_of, timed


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


def test_eight_cases_take_at_most_60_lines_and_verbose_gives_the_rest(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    result = quick(graphs.encoder(), batch=[1, 2, 4, 8], opt=["all", "basic"])
    # Drawing the page three times would be most of this test's time.
    monkeypatch.setattr("onnxprof.report.page.report_html", lambda _: "")
    result.save("out")
    main(["report", "out"])
    short = capsys.readouterr().out
    main(["report", "out", "--verbose"])
    whole = capsys.readouterr().out
    assert len(short.splitlines()) <= 60 < len(whole.splitlines())
    parts = ("Latency", "Time per operator type", "Slowest kernels", "Memory", "--verbose adds")
    assert all(part in short for part in parts) and "Growth with batch" in whole


def test_the_members_of_other_are_named():
    kernels = [Kernel(f"k{i}", f"Type{chr(65 + i)}", [100.0 - i], "cpu") for i in range(15)]
    result = recorded(replace(timed([1.0]), kernels=kernels))
    assert "The other types are TypeI, TypeJ" in text_of(result)
    assert re.search("Other is TypeH.*TypeO", report_html(result._view))


def test_a_limit_is_named_with_its_excess():
    search = Search("latency", max_p95_ms=10, default=0, nearest_miss=0)
    text = text_of(recorded(timed([12.5] * 20), kind="tune", search=search))
    assert "It is over --max-p95 by 25%." in text


def test_a_ratio_that_differs_from_its_two_times_says_why():
    sides = timed([10, 10, 20], side="A"), timed([11, 22, 22], side="B")
    assert "taken round by round" in text_of(recorded(*sides, kind="compare", pairs=[(0, 1)]))
    sides = timed([10] * 3, side="A"), timed([11] * 3, side="B")
    assert "round by round" not in text_of(recorded(*sides, kind="compare", pairs=[(0, 1)]))


def test_a_skipped_case_has_its_reason_and_no_note_on_how_it_ran():
    skipped = timed([], batch=2).noting("It ran on a copy.").skipped("too large")
    text = text_of(recorded(timed([1.0]), skipped))
    assert "too large" in text and "ran on a copy" not in text


def test_an_imported_trace_claims_no_ceilings():
    page = report_html(onnxprof.load(FIXTURES / "traces/cpu-1.32.0-loop.json")._view)
    assert "ceiling" not in page[page.index("<main>") : page.index("</main>")].lower()


def test_a_number_is_rounded_once():
    assert [number(each) for each in (9.996, 0.99996, 1.2349)] == ["10.0", "1.00", "1.23"]
