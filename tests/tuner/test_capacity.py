"""The search for the highest rate, against a made-up server."""

from unittest import mock

import pytest
from msgspec.structs import replace

from onnxprof.bench.load_statistics import likely_rate
from onnxprof.results.tune import TuneRequest
from onnxprof.results.turn import LoadInterval, Turn
from onnxprof.tuner import capacity
from onnxprof.tuner.capacity import confirmed_rate
from onnxprof.tuner.policy import POLICY
from tests.running import timed

SEARCH = TuneRequest("capacity", max_p99_ms=50)


@pytest.fixture(autouse=True, scope="module")
def _each_queue_is_simulated_once():
    """The server's calls always run for 5 ms, so only the limit and the slowdown matter."""
    rates = {}

    def once(served, *limits):
        if limits not in rates:
            rates[limits] = likely_rate(served, *limits)
        return rates[limits]

    with mock.patch.object(capacity, "likely_rate", once):
        yield


def server(most, tried, slow_run=None):
    """Its p99 grows as a queue's does, and reaches the limit at the rate `most`."""

    def serve(rate, _):
        tail_ms = 10 / max(1 - 0.8 * rate / most, 1e-3) * (2 if len(tried) == slow_run else 1)
        tried.append((rate, tail_ms))
        interval = LoadInterval([0.0] * 200, [5.0] * 200, 1, 1)
        turns = [Turn(0, 0, [tail_ms] * 200, load_interval=interval)]
        return replace(timed([], workers=1, rate=rate), turns=turns)

    return serve


@pytest.mark.parametrize("slow_run", range(7))
@pytest.mark.parametrize("start", [0.2, 0.6, 1.05])
@pytest.mark.parametrize("most", [100, 160, 400])
def test_a_claimed_rate_had_room_to_spare_in_its_last_two_runs(most, start, slow_run):
    rate = confirmed_rate(server(most, tried := [], slow_run), start * most, SEARCH, print)
    assert [run[0] for run in tried[-2:]] == [rate, rate]
    assert max(tail_ms for _, tail_ms in tried[-2:]) <= POLICY.p99_headroom * 50
    # Calls of 5 ms fill one worker at 200 a second, and at 143 on a machine that is 40% slower.
    if (most, start, slow_run) == (100, 0.2, 2):
        # It starts low and its last try is the slow one: 20, 40, and a miss at 80.
        assert rate == 40
    else:
        assert 0.45 * min(most, 143) < rate < 143


def test_no_rate_is_claimed_if_none_has_room():
    notes, search = [], TuneRequest("capacity", max_p99_ms=12)
    assert confirmed_rate(server(100, []), 20, search, notes.append) == 0
    assert notes[0].startswith("No rate of calls met")
