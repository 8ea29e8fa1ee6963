import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxprof.bench.metrics.classes import edit_distance
from onnxprof.tuner.program.alignment import aligned
from onnxprof.tuner.program.printed_output import difference


def counts(unchanged, text, tolerance=0.01):
    seen = difference(unchanged, text, tolerance)
    return seen.lines, seen.changed


@pytest.mark.parametrize(
    ("before", "after", "changed"),
    [
        ("cat 0.931", "cat 0.9312", 0),
        ("score=1.0", "score=1", 0),
        ("[ 0.5 -0.25]", "[5.0e-01 -2.5e-01]", 0),
        ("cat 0.93", "dog 0.93", 1),
        ("cat 0.93", "cat 0.71", 1),
        ("class 281", "class 282", 1),
        ("cat 0.93", "cat nan", 1),
        ("gain 0.5", "gain -0.5", 1),
        ("é 1.5", "è 1.5", 1),
        ("cat", "", 1),
        ("10%\r50%\rcat", "20%\rcat\r", 0),
    ],
)
def test_numbers_are_compared_as_numbers_and_words_as_words(before, after, changed):
    assert counts([before, before], after) == (1, changed)


def test_fractions_that_all_drift_are_seen_though_no_line_changes():
    before, after = ("".join(f"x {n * scale:.4f}\n" for n in range(50, 99)) for scale in (1, 1.03))
    seen = difference([before, before], after, 0.01)
    assert seen.changed == 0 and 0.02 < seen.moved < 0.03


@pytest.mark.parametrize(
    "line",
    [
        "took {} s",
        "Done in {}s",
        "{} images/s",
        "elapsed: {}",
        "{} ms per call",
        "time={}",
        "Finished ({}s)",
        '{{"elapsed_ms":{}}}',
        "{} fps",
    ],
)
def test_a_time_is_no_answer_even_if_two_runs_agree_on_it(line):
    before = f"cat 0.9\n{line.format(2.0)}"
    assert counts([before, before], f"cat 0.9\n{line.format(1.1)}")[1] == 0
    assert counts([before, before], f"cat 0.5\n{line.format(1.1)}")[1] == 1


def test_times_within_a_recording_are_answers():
    before = "".join(f"time {n}.5 s\n" for n in range(10))
    assert counts([before, before], before.replace("3.5", "9.5")) == (10, 1)


def test_what_varies_between_unchanged_runs_is_left_out_by_its_column():
    def run(clock, times, name, label="cat"):
        rows = (f"12:00:{clock} {label} 0.9 ({ms}ms)" for ms in times)
        return "\n".join([*rows, f"saved to /tmp/{name}"])

    unchanged = [run(10, [5, 5, 6, 7, 8], "a1"), run(11, [5, 6, 7, 8, 8], "b2")]
    assert counts(unchanged, run(59, [2] * 5, "c3")) == (6, 0)
    assert counts(unchanged, run(59, [2] * 5, "c3", "dog")) == (6, 5)


def test_a_score_is_an_answer_though_times_end_other_lines():
    def run(score, ms):
        return "".join(f"img{n} score: {score}\nlatency: {ms + n}\n" for n in range(10))

    assert counts([run(0.91, 12.5), run(0.91, 13.1)], run(0.12, 6.2)) == (20, 10)


def test_a_line_that_comes_and_goes_does_not_excuse_many():
    assert counts(["a\nb", "a\nb\nwarning"], "a\nb\nwarning") == (2, 0)
    assert counts(["a\nb", "a\nb\nwarning"], "a\nb" + "\nbox" * 9)[1] > 5


def test_order_counts_unless_the_unchanged_runs_differ_in_it():
    assert counts(["a 1\nb 2", "a 1\nb 2"], "b 2\na 1") == (2, 2)
    assert counts(["a 1\nb 2\nc 3", "b 2\nc 3\na 1"], "c 3\nb 2\na 1") == (3, 0)
    assert counts(["1 7\n2 8\n3 9", "2 8\n3 9\n1 7"], "3 9\n2 5\n1 7") == (3, 1)


@given(st.integers(2, 40), st.data())
def test_one_line_more_or_less_changes_one_line(count, data):
    lines = [f"item {n} 0.{n}" for n in range(count)]
    at, before = data.draw(st.integers(0, count - 1)), "\n".join(lines)
    assert counts([before] * 2, "\n".join(lines[:at] + lines[at + 1 :])) == (count, 1)
    assert counts([before] * 2, "\n".join([*lines[:at], "new", *lines[at:]])) == (count + 1, 1)


@pytest.mark.parametrize(
    "line",
    [
        lambda n: f"{n * 37 % 101 / 101:.4f} {n * 13 % 89 / 89:.4f}",
        lambda n: ["cat", "dog", "bird"][n * n % 7 % 3],
        lambda n: f"12:00:{n % 60:02} image {n}: {n * 37 % 101 / 101:.4f}",
    ],
)
def test_one_missing_line_among_thousands_that_look_alike_changes_one(line):
    lines = list(map(line, range(2000)))
    before = "\n".join(lines)
    assert counts([before] * 2, "\n".join(lines[:100] + lines[101:])) == (2000, 1)
    moved = [*lines[:100], *lines[101:1500], "new", *lines[1500:]]
    assert counts([before] * 2, "\n".join(moved)) == (2001, 2)


@given(st.text("abc", max_size=12), st.text("abc", max_size=12))
def test_an_alignment_has_the_fewest_edits(first, second):
    places = aligned(len(first), len(second), lambda a, b: first[a] == second[b])
    paired = [place for place in places if place is not None]
    assert paired == sorted(set(paired))
    wrong = sum(place is None or first[at] != second[place] for at, place in enumerate(places))
    assert wrong + len(second) - len(paired) == edit_distance(first, np.array(list(second)))


@pytest.mark.parametrize(
    ("line", "has_answers"),
    [
        (lambda n: f"{n}/50 done, {2 * n}.0%", False),
        (lambda n: f"reading photos/{'abcdefghijklmnopq'[n % 17]}.jpg", False),
        (lambda n: ["loading", "saved"][n % 2], False),
        (lambda n: f"image {n}: {n * 37 % 4}", True),
        (lambda n: ["POSITIVE", "NEGATIVE"][n * n % 7 % 2], True),
        (lambda n: f"the word {'abcdefghijklmnopq'[n % 17]}", True),
    ],
)
def test_results_are_told_from_progress(line, has_answers):
    text = "\n".join(map(line, range(50)))
    assert difference([text] * 2, text, 0.01).has_answers == has_answers


@given(st.text("0123456789.eE-+: sa\n\r٣"), st.text("0123456789.e- sa\n"))
def test_no_text_differs_from_itself(text, other):
    seen = difference([text, other], text, 0.001)
    assert (seen.changed, seen.moved) == (0, 0)
