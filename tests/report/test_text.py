import json
from pathlib import Path

import onnx
import pandas as pd
import pytest

import onnxprof
from onnxprof.cli import main
from onnxprof.report.markdown import markdown
from onnxprof.report.result import wrap
from onnxprof.results.recording import Source
from onnxprof.results.storage import read_recording
from tests import graphs
from tests.report import built
from tests.running import FIXTURES, quick, recorded

NAMES = [*graphs.HOSTILE_NAMES, "\x1b[2Jwipe"]


@pytest.fixture(scope="module")
def hostile():
    return recorded(built.with_layers(NAMES))


def test_names_stay_text_in_the_terminal(hostile):
    text = repr(hostile)
    assert all(name in text for name in [*graphs.HOSTILE_NAMES, "\\x1b[2Jwipe"])
    assert "\x1b" not in text


def test_names_stay_text_in_markdown_and_notebooks(hostile):
    for text in (markdown(hostile._summary), hostile._repr_html_()):
        assert "script" in text
        assert "<b>" not in text


@pytest.mark.e2e
def test_names_stay_text_from_the_model_to_the_csv_files(no_report):
    quick(graphs.mlp(NAMES)).save("out")
    kernels = pd.read_csv("out/kernels.csv")
    assert [json.loads(cell)[0] for cell in kernels["layers"][::2]] == NAMES
    assert "'=1+1" in set(kernels["kernel"])


@pytest.mark.parametrize("kind", ["profile", "compare", "tune", "ops"])
def test_the_summary_fits_100_columns(kind):
    lines = repr(onnxprof.load(FIXTURES / "format-1" / f"{kind}.json")).splitlines()
    assert 60 < max(map(len, lines)) <= 100


@pytest.mark.e2e
def test_perfetto_gets_the_users_names_and_the_corrected_times(swept, no_report):
    result = onnxprof.load(swept)
    result.save("out", export="perfetto")
    events = json.loads(Path("out/perfetto.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert "block.conv1" in {event["name"] for event in slices}
    durations = [event["dur"] for event in slices]
    assert durations == pytest.approx(list(result.kernels["time_ms"] * 1e3), abs=1e-3)


@pytest.mark.e2e
def test_netron_gets_an_annotated_copy(swept, mlp_file, capsys, no_report):
    assert main(["report", str(swept), "--export", "netron", "--out", "out"]) == 0
    notes = {node.name: node.doc_string for node in onnx.load("out/annotated.onnx").graph.node}
    assert notes["block.conv1"].count(" ms (") == 3
    assert "batch 8: fused into block.conv1" in notes["block.bn1"]
    assert main(["report", str(swept), "--export", "netron", "--model", str(mlp_file)]) == 2
    assert "is not it" in capsys.readouterr().err


@pytest.mark.filterwarnings("error")
def test_equal_kernels_still_get_an_axis():
    low, high = recorded(built.with_layers("abc")).plot.roofline().axes[0].get_xlim()
    assert high > 1.9 * low


def test_random_weights_are_said_only_of_the_models_that_have_them():
    recording = read_recording(FIXTURES / "format-1" / "profile.json")
    recording.sources.append(Source("exported", "", weights="random"))
    assert "weights of exported: random" in " ".join(repr(wrap(recording)).split())
