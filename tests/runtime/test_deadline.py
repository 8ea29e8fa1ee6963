"""A deadline ends every wait for a worker or a child."""

import itertools

import numpy as np
import psutil
import pytest

from onnxprof.runtime.deadline import Deadline, OutOfTime
from onnxprof.runtime.session_config import SessionConfig
from onnxprof.runtime.workers.children import call_in_child
from onnxprof.runtime.workers.process import Interpreter, WorkerError
from onnxprof.runtime.workers.untimed import UntimedWorker
from tests import graphs


def after_a_few_looks():
    return Deadline(3, itertools.count().__next__)


@pytest.mark.e2e
def test_a_call_that_never_ends_is_stopped_and_the_worker_starts_again(tmp_path, mlp_file):
    endless = SessionConfig(graphs.save(graphs.looping(turns=2**60), tmp_path / "endless.onnx"))
    feed = {"x": np.ones((4, 64), "f")}
    with UntimedWorker(Interpreter(), tmp_path) as worker:
        worker.load(endless)
        with pytest.raises(OutOfTime), after_a_few_looks().enforced():
            worker.outputs(endless, feed)
        (output,) = worker.outputs(SessionConfig(mlp_file), feed).values()
        assert output.shape == (4, 64)


def test_a_child_that_never_ends_is_killed():
    before = set(psutil.Process().children())
    with pytest.raises(OutOfTime), after_a_few_looks().enforced():
        call_in_child("signal:pause", {})
    assert set(psutil.Process().children()) <= before


def test_a_childs_error_of_several_lines_is_reported_from_its_start():
    with pytest.raises(WorkerError, match=r"^AssertionError: Items are not equal: .* 1 .* 2$"):
        call_in_child("numpy.testing:assert_equal", {"actual": 1, "desired": 2})
