"""What is shown before a command ends."""

import os
import sys
from types import SimpleNamespace

import psutil
import pytest

import onnxprof
from onnxprof.api import notebook
from onnxprof.cli import main
from onnxprof.cli.console import Display
from onnxprof.profiler.program.replay_budget import START_S, replay_pass_s, replay_s
from onnxprof.report.live import live_table
from onnxprof.results.case import Case
from onnxprof.results.measurement import Measurement
from onnxprof.results.recording import ProfileRecording
from onnxprof.runtime.devices import neighbors
from onnxprof.runtime.timers.node_clocks import NodeClocks
from tests import graphs
from tests.inputs.shortcuts import no_peaks  # noqa: F401
from tests.running import timed
from tests.runtime.programs import program


def so_far(*latencies_ms):
    cases = [timed([ms], batch, provider="cpu") for batch, ms in enumerate(latencies_ms, 1)]
    waiting = Measurement(Case("model", "cpu", batch=8))
    return live_table(ProfileRecording(measurements=[*cases, waiting]))


def test_a_log_gets_one_early_line(capsys):
    display = Display()
    for table in (so_far(20), so_far(21, 40)):
        display.show(table)
    assert capsys.readouterr() == ("", "First result (batch 1): 20.0 ms a call. Still measuring.\n")


def test_a_terminal_gets_a_row_as_soon_as_a_case_has_a_figure(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    display, frames = Display(), []
    for table in (so_far(20), so_far(21, 40)):
        display.show(table)
        frames.append(capsys.readouterr().err)
    display.close()
    assert "20.0" in frames[0] and "batch 2" not in frames[0]
    assert "21.0" in frames[1] and "40.0" in frames[1]


@pytest.mark.e2e
@pytest.mark.usefixtures("no_peaks")
def test_a_notebook_shows_the_table_and_keeps_the_result_of_an_interrupted_run(monkeypatch):
    import IPython.display

    def interrupt(*_):
        raise KeyboardInterrupt

    frames = []
    handle = SimpleNamespace(update=lambda html: frames.append(html.data))
    monkeypatch.setattr(sys.modules["IPython"], "get_ipython", lambda: SimpleNamespace(kernel=1))
    monkeypatch.setattr(IPython.display, "display", lambda *_, **__: handle)
    monkeypatch.setattr(notebook, "UPDATE_S", 1e9)
    monkeypatch.setattr(NodeClocks, "turn", interrupt)
    with pytest.raises(KeyboardInterrupt):
        onnxprof.profile(graphs.mlp(), batch=[1, 2], provider="cpu", runs=2)
    assert [frame.count("<td class") for frame in frames if "so far" in frame] == [1, 2]
    assert "batch 2" in frames[-1] and "interrupted" in frames[-1]


@pytest.mark.e2e
@pytest.mark.usefixtures("no_peaks", "no_report")
def test_a_programs_summary_comes_before_its_replay_which_keeps_to_the_budget(capsys):
    app = program("opened().run(None, feed())")
    assert main(["run", "--budget", "0.00001", "--", *app]) == 0
    printed, early = (" ".join(text.split()) for text in capsys.readouterr())
    assert "Where the program's time went" in early and "First result" not in early
    assert "did not fit into the budget; all of them need at least" in printed


def session(call_ms, calls=100, load_ms=100):
    return SimpleNamespace(total_ms=call_ms * calls, calls=calls, load_ms=load_ms, loads=1)


def test_the_budget_is_shared_by_time_and_never_exceeded():
    waiting, left_s, shares = [session(100), session(30), session(2000, 1), session(1)], 20.0, []
    while waiting:
        shares.append(replay_s(waiting.pop(0), waiting, left_s))
        left_s -= shares[-1]
    assert shares[0] > shares[1] > shares[3] >= START_S and shares[2] == 0
    assert sum(shares) == pytest.approx(20)


def test_a_slow_model_is_replayed_on_one_typical_sample():
    assert replay_pass_s(session(2000), 30) == 0 < replay_pass_s(session(10), 30)


def test_a_process_that_cannot_be_read_does_not_end_the_command(monkeypatch):
    name = psutil.Process.name

    def only_our_own(process):
        if process.pid != os.getpid():
            raise OSError(87, "Invalid parameter")
        return name(process)

    monkeypatch.setattr(psutil.Process, "name", only_our_own)
    assert list(neighbors._cpu_times()) == [os.getpid()]
