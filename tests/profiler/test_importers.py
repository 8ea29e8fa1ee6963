import gzip
import json
import re
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from msgspec.structs import replace

import onnxprof
from onnxprof.errors import InputError
from onnxprof.report.caffe2 import caffe2_text
from tests import graphs
from tests.profiler.in_process import measured
from tests.running import recorded

PUBLISHED_LOG = Path(__file__).parents[3] / "shared" / "data" / "caffe2_resnet18.log"
LOG = """Batch Size=1
I0101 10:00:00.000000 1 net.cc:9] Main run finished. Milliseconds per iter: 7.5. Iters per second: 133
I0101 10:00:00.000000 1 net.cc:9] Operator #0 (a, Conv) 2 ms/iter
I0101 10:00:00.000000 1 net.cc:9] Operator #1 (b, Conv) 4.5 ms/iter
I0101 10:00:00.000000 1 net.cc:9] Operator #2 (c, Relu) 1e-01 ms/iter
"""  # noqa: E501


def load_text(text):
    Path("run.log").write_bytes(text.encode())
    return onnxprof.load("run.log")


@pytest.mark.parametrize("text", [LOG, "\ufeffMy run\r\n\r\n" + LOG.replace("\n", "\r\n")])
def test_a_caffe2_log(text):
    result = load_text(text)
    assert result.op_types[["op_type", "time_ms"]].values.tolist() == [["Conv", 6.5], ["Relu", 0.1]]
    assert result.cases["latency_ms"][0] == 7.5
    assert result.cases[["latency_low_ms", "provider", "macs"]].isna().all(axis=None)
    assert ">Imported<" in result.save("out").read_text(encoding="utf-8")


def test_a_gzipped_log_is_read():
    Path("run.log.gz").write_bytes(gzip.compress(LOG.encode()))
    assert onnxprof.load("run.log.gz").cases["latency_ms"][0] == 7.5


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.log", LOG.encode("utf-16"), "is UTF-16 text.* Save it as UTF-8"),
        ("run.log.gz", gzip.compress(LOG.encode("utf-16")), "is UTF-16 text"),
        ("trace.json", '\ufeff[{"name": "a"}]'.encode("utf-16-be"), "is UTF-16 text"),
        ("profile.json", '{"format_version": 2}'.encode("utf-16"), "is UTF-16 text"),
        ("profile.json.gz", gzip.compress(b'{"format_version": 2}'), "gzipped result. Unpack"),
    ],
    ids=["log", "gzipped log", "trace", "result", "gzipped result"],
)
def test_an_encoding_that_is_not_read_is_named(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        onnxprof.load(name)


def test_a_cut_off_line_is_named_and_not_left_out():
    with pytest.raises(InputError, match="line 4"):
        load_text(LOG.replace("4.5 ms/iter", "4."))


@pytest.mark.skipif(not PUBLISHED_LOG.exists(), reason="the published log is not part of onnxprof")
def test_the_published_logs_own_totals_are_recomputed():
    result = onnxprof.load(PUBLISHED_LOG)
    sections = PUBLISHED_LOG.read_text().split("Batch Size=")[1:]
    assert list(result.cases["batch"]) == [1, 2, 8, 16]
    for section, (_, rows) in zip(
        sections, result.op_types.groupby("case", sort=False), strict=True
    ):
        totals = re.findall(r"\]\s+([\d.e-]+) (\w+)$", section.split("Time per op")[1], re.M)
        found = dict(zip(rows["op_type"], rows["time_ms"], strict=True))
        assert found == pytest.approx({name: float(ms) for ms, name in totals}, rel=1e-4)
    fits = result.scaling[result.scaling["level"] == "op_type"].set_index("name")
    assert list(fits["growth"][["Transpose", "Conv"]]) == ["fixed", "proportional"]
    assert fits["fixed_ms"]["Transpose"] == pytest.approx(3.9, abs=0.15)


def test_caffe2_output_reads_back():
    cases = {
        batch: measured(graphs.cnn(batch), call_us=lambda _, us=37.5 * batch: us)
        for batch in (1, 2, 8)
    }
    result = recorded(
        *(replace(m, case=replace(m.case, batch=batch)) for batch, m in cases.items())
    )
    text = caffe2_text(result._tables)
    again = load_text(text)
    assert list(again.op_types["time_ms"]) == pytest.approx(list(result.op_types["time_ms"]), 1e-4)
    assert list(again.cases["batch"]) == [1, 2, 8]
    headings = [line for line in text.splitlines() if line.endswith("per operator type:")]
    assert [
        line.split()[0] for line in headings[:5]
    ] == "Time FLOP Feature Feature Parameter".split()


def test_a_trace_made_elsewhere_is_tied_to_layers_given_the_model(tmp_path):
    model = graphs.save(graphs.cnn(), tmp_path / "cnn.onnx")
    options = ort.SessionOptions()
    options.enable_profiling = True
    session = ort.InferenceSession(model, options, ["CPUExecutionProvider"])
    for _ in range(6):
        session.run(None, {"x": np.ones((1, 3, 16, 16), np.float32)})
    trace = session.end_profiling()
    alone, named = onnxprof.load(trace), onnxprof.load(trace, model=model)
    text = " ".join(repr(alone).split())
    assert "left out as warm-up" in text
    assert "include the profiler's own cost" in text
    assert alone.cases["latency_ms"].isna().all()
    assert set(alone.kernels["origin"]) == {"unknown"}
    convolutions = named.kernels["layers"][named.kernels["op_type"].str.endswith("Conv")]
    assert list(convolutions.str[0]) == ["stem.conv", "block.conv1", "block.conv2"]
    with pytest.raises(InputError, match="Give the model that was traced"):
        onnxprof.load(trace, model=graphs.save(graphs.mlp(), tmp_path / "other.onnx"))


def test_a_log_that_ends_inside_a_number_is_refused():
    with pytest.raises(InputError, match="line 2"):
        load_text(LOG[: LOG.index("7.5") + 1])


def traced(batches):
    options = ort.SessionOptions()
    options.enable_profiling = True
    session = ort.InferenceSession(
        graphs.mlp().SerializeToString(), options, ["CPUExecutionProvider"]
    )
    for batch in batches:
        session.run(None, {"x": np.ones((batch, 64), np.float32)})
    return Path(session.end_profiling())


def test_runs_at_two_batch_sizes_are_two_cases_in_any_packaging():
    trace = traced([1, 1, 500, 1, 500, 500, 500])
    result = onnxprof.load(trace)
    assert list(result.cases["batch"]) == [1, 500]
    shapes = [m.kernels[-1].outputs[0][1] for m in result._recording.measurements]
    assert shapes == [[1, 64], [500, 64]]
    wrapped = json.dumps(
        {"displayTimeUnit": "ms", "traceEvents": json.loads(trace.read_text())}, indent=1
    )
    for content in (
        gzip.compress(trace.read_bytes()),
        wrapped.encode(),
        gzip.compress(wrapped.encode()),
    ):
        Path("other").write_bytes(content)
        assert list(onnxprof.load("other").kernels["time_ms"]) == list(result.kernels["time_ms"])
    Path("other").write_bytes(content[:-20])
    with pytest.raises(InputError, match="damaged gzip"):
        onnxprof.load("other")
    assert "9 different sets of shapes" in repr(onnxprof.load(traced(range(1, 10))))
