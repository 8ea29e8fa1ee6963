"""The search for the highest rate, against a made-up server."""

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from onnxprof.results.search import Search
from onnxprof.results.turn import LoadInterval, Turn
from onnxprof.search.capacity import confirmed
from tests.running import timed

SEARCH = Search("capacity", max_p99_ms=50)


def server(most, tried):
    """Its p99 grows as a queue's does, and reaches the limit at the rate `most`."""

    def serve(rate, _):
        tried.append(rate)
        tail_ms = 10 / max(1 - 0.8 * rate / most, 1e-3)
        interval = LoadInterval([0.0] * 200, [5.0] * 200, 1, 1)
        turns = [Turn(0, 0, [tail_ms] * 200, load_interval=interval)]
        return replace(timed([], workers=1, rate=rate), turns=turns)

    return serve


@given(st.sampled_from([100, 130, 160]), st.sampled_from([0.4, 0.6, 0.8, 1.05]))
def test_a_timid_start_is_raised_and_only_a_rate_that_held_is_claimed(most, start):
    rate = confirmed(server(most, tried := []), start * most, SEARCH, print)
    assert rate in tried and 0.8 * most <= rate <= most
