import ast
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from onnxprof.profiler.program.sessions import read_recorded
from onnxprof.runtime import recorder
from onnxprof.runtime.recorder import input_store
from onnxprof.runtime.recorder.counters import INSIDE, Counter, Session
from onnxprof.runtime.recorder.values import arrays_of, read_sample, write_sample
from tests.runtime.programs import recorded


def test_every_way_to_call_is_counted_and_its_values_are_kept():
    record = recorded("""
        import threading
        # Inputs are kept within a share of the elapsed time, so that limit is removed.
        from _onnxprof_recorder import counters, input_store
        input_store.SLOW_WRITE_S = input_store.EXTRA_S = counters.TIME_SHARE = 1e9
        s = opened(threads=2)
        value = lambda n: ort.OrtValue.ortvalue_from_numpy(feed(2**n, n)["x"])
        name = s.get_outputs()[0].name
        s.run(None, feed(1, 0))
        s.run(input_feed={"x": value(1)}, output_names=None)
        s.run_with_ort_values(None, {"x": value(2)})
        held = feed(16, 4)["x"]
        for bind in (
            lambda b: b.bind_cpu_input("x", feed(8, 3)["x"]),
            lambda b: b.bind_input("x", "cpu", 0, np.float32, held.shape, held.ctypes.data),
            lambda b: b.bind_ortvalue_input(name="x", ortvalue=value(5)),
        ):
            bind(binding := s.io_binding())
            binding.bind_output(name)
            s.run_with_iobinding(binding)
        s.run(None, {"x": feed(64, 6)["x"].tolist()})
        done, last = threading.Event(), feed(128, 7)
        s.run_async([name], last, lambda *_: done.set(), None)
        done.wait()
    """)
    (session,) = record.sessions
    assert (record.fault, session.stats.loads, session.stats.bound) == ("", 1, 3)
    assert [(c.shapes, c.count) for c in session.calls] == [({"x": [2**n, 8]}, 1) for n in range(8)]
    kept = [read_sample(file)["x"] for calls in session.calls for file in calls.files]
    assert len(kept) == 8
    assert all((x == np.log2(len(x))).all() for x in kept)


def test_a_sessions_config_entries_are_recorded():
    record = recorded("""
        options = ort.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        ort.InferenceSession("mlp.onnx", options, ["CPUExecutionProvider"]).run(None, feed(1, 0))
    """)
    assert not record.sessions[0].stats.spins


@pytest.mark.e2e
def test_threads_forks_and_other_pythons_are_seen_even_if_they_are_killed():
    record = recorded(
        """
        import subprocess, threading
        s = opened()
        work = lambda count: [s.run(None, feed()) for _ in range(count)]
        if sys.argv[1:]:
            sys.exit(len(work(7)) - 7)
        threads = [threading.Thread(target=work, args=[1500]) for _ in range(3)]
        [t.start() for t in threads], [t.join() for t in threads]
        if not (child := os.fork()):
            work(500), os._exit(0)
        os.waitpid(child, 0)
        subprocess.run([sys.executable, "app.py", "child"], check=True)
        os.kill(os.getpid(), 9)
        """,
        status=-9,
    )
    (session,) = record.sessions
    assert (session.stats.calls, session.stats.loads, session.stats.processes) == (5007, 2, 3)


def test_models_that_do_not_outlast_the_program_are_copied_once():
    record = recorded("""
        import tempfile
        data = open("mlp.onnx", "rb").read()
        for _ in range(3):
            opened(data).run(None, feed())
        with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
            file.write(data), file.flush()
            opened(file.name).run(None, feed())
    """)
    (session,) = record.sessions
    (copy,) = Path().glob("*/models/*")
    assert (session.stats.loads, session.stats.kept_model) == (4, True)
    for file in (copy / "model.onnx", session.config.model):
        assert file.read_bytes() == Path("mlp.onnx").read_bytes()


@pytest.mark.e2e
def test_models_that_differ_in_one_byte_stay_apart_and_external_data_is_copied():
    record = recorded("""
        import dataclasses, onnx, tempfile
        model = onnx.load("mlp.onnx")
        for last in "ab":
            model.doc_string = "x" * 2_000_001 + last
            opened(model.SerializeToString())
        with tempfile.TemporaryDirectory() as folder:
            for tensor, name in zip(model.graph.initializer, ("w.bin", "w" * 130 + ".bin")):
                onnx.external_data_helper.set_external_data(tensor, name)
            onnx.save(model, folder + "/m.onnx")
            unhashable = type("S", (ort.InferenceSession,), {"__eq__": lambda a, b: False})
            unhashable(folder + "/m.onnx", providers=["CPUExecutionProvider"]).run(None, feed())
    """)
    assert (record.fault, sorted(s.stats.calls for s in record.sessions)) == ("", [0, 0, 1])
    assert len(list(Path().glob("*/models/*/w*.bin"))) == 2


def test_the_program_runs_as_it_would_have(monkeypatch, capfd):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("MINE = 1")
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()))
    record = recorded("""
        import inspect, random, sitecustomize, weakref
        random.seed(1), (state := random.getstate())
        s = opened()
        [s.run(None, feed()) for _ in range(300)]
        try:
            s.run(None, {})
        except ValueError as error:
            print(sitecustomize.MINE, random.getstate() == state, "missing" in str(error))
        print(*inspect.signature(s.run).parameters, "onnxprof" in sys.modules)
        held, s = weakref.ref(s), None
        print(held())
    """)
    assert (
        capfd.readouterr().out == "1 True True\noutput_names input_feed run_options False\nNone\n"
    )
    assert [(c.count, c.failed) for c in record.sessions[0].calls] == [(300, False), (1, True)]
    assert record.sessions[0].config.env["PYTHONPATH"] == os.environ["PYTHONPATH"]


@pytest.mark.parametrize(
    "fault",
    [
        "import shutil; shutil.rmtree(samples)",
        "sys.modules['_onnxprof_recorder.counters'].Log = None",
        "sys.modules['_onnxprof_recorder.counters'].Counter.called = None",
        "sys.modules['_onnxprof_recorder.hooks'].describe = None",
    ],
)
def test_a_fault_in_the_recorder_never_breaks_the_program(fault, capfd):
    locate = "samples = os.environ['PYTHONPATH'].split(os.pathsep)[0] + '/samples'"
    restore = "os.makedirs(samples, exist_ok=True)"
    record = recorded(f"{locate}\n{fault}\nprint(opened().run(None, feed(3))[0].shape)\n{restore}")
    assert capfd.readouterr() == ("(3, 8)\n", "")
    assert record.fault or record.sessions[0].calls[0].unkept


def test_it_is_written_for_old_pythons_and_needs_only_numpy():
    for file in Path(recorder.__file__).parent.glob("*.py"):
        tree = ast.parse(file.read_text(), feature_version=(3, 8))
        assert "onnxprof" not in [getattr(n, "module", "") for n in ast.walk(tree)]


@given(
    arrays.arrays(
        st.sampled_from(["?", "u1", "i8", "f2", ">f4", "U3"]),
        arrays.array_shapes(min_dims=0, min_side=0),
    )
)
def test_a_sample_comes_back_as_it_was(tmp_path, array):
    feed = {"file": array.T, "items": [array, array], "absent": None}
    write_sample(tmp_path / "sample", arrays_of(feed, ["items"]))
    expected = {"file": array.T, "items[0]": array, "items[1]": array}
    np.testing.assert_equal(read_sample(tmp_path / "sample"), expected)


def new_counter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("counter")
    (folder / input_store.SAMPLES).mkdir()
    counter = Counter(folder, -1e9)
    return counter, Session(counter.counters_for({"path": "model.onnx"}), True), folder


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(1, 20)), min_size=1, max_size=8))
def test_time_in_overlapping_calls_counts_once(tmp_path_factory, spans):
    counter, session, _ = new_counter(tmp_path_factory)
    spans, history = sorted((start + length, start) for start, length in spans), {0: 0.0}
    for end, start in spans:
        before = history[max(at for at in history if at <= start)]
        counter.called(session, None, start, end, before)
        history[end] = counter.counters[INSIDE]
    union = len({tick for end, start in spans for tick in range(start, end)})
    assert max(end - start for end, start in spans) <= counter.counters[INSIDE] <= union
    if len(spans) <= 2 or union == sum(end - start for end, start in spans):
        assert counter.counters[INSIDE] == union


def test_kept_inputs_are_bounded_and_stand_for_every_call(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(input_store, "MAX_BYTES", 50_000)
    monkeypatch.setattr(input_store, "perf_counter", lambda: 0.0)
    counter, session, folder = new_counter(tmp_path_factory)
    sizes = np.random.default_rng(0).integers(1, 2000, 5000)
    for at, size in enumerate(sizes, 1):
        counter.called(session, {"x": np.zeros(size, "f")}, at, at + 0.5, 0)
    (saved,) = read_recorded(folder, Path("kept")).sessions
    kept = Path("kept", saved.stats.kept)
    assert len(session.stats.seen) <= 1024
    assert (
        sum(read_sample(f)["x"].nbytes for f in (folder / input_store.SAMPLES).iterdir()) <= 50_000
    )
    counts = ast.literal_eval((kept / "onnxprof-counts.json").read_text())
    assert sum(counts.values()) == pytest.approx(5000)
    mean = sum(np.load(kept / name)["x"].size * n for name, n in counts.items()) / 5000
    assert mean == pytest.approx(sizes.mean(), rel=0.1)
