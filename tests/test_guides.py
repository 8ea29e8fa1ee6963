"""The commands and the code of the README and the guides, as they are written."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxprof
from tests import graphs
from tests.pages import follow, installed, steps
from tests.systems.readme import ROOT, succeeding, write_program

pytestmark = [pytest.mark.extra, pytest.mark.e2e]
# Enough to validate an accuracy loss of at most 20%.
SAMPLES = 100
UNTIMED = ("doctor", "extract", "history", "report")


def guide(name):
    return installed(f"docs/guides/{name}.md")


def briefly(line, fix="no_arena", more=""):
    """Give a command that measures two calls, and `tune` one fix unless it names its own."""
    if not line.startswith("onnxprof") or line.split()[1] in UNTIMED:
        return line
    own, dashes, program = re.sub(r" --(runs|budget) \d+", "", line).partition(" -- ")
    if " tune " in line and "--fix" not in line:
        more += f" --fix {fix}"
    return f"{own} --runs 2 --warmup 0 {more}{dashes}{program}"


def abridged(line):
    """Also give it one thread, int8, and an accuracy limit that few samples can validate.

    With so few calls, --fail-above never has the evidence to fail by chance.
    """
    return briefly(line.replace("--max-drop 1%", "--max-drop 20%"), "int8_static", "--threads 1")


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """The folder that the first guide sets up, with fewer and smaller images."""
    folder = tmp_path_factory.mktemp("guides")
    shutil.copytree(ROOT / "examples", folder / "examples")
    script = folder / "examples/stripes.py"
    script.write_text(script.read_text().replace("CHANNELS = 48,", "CHANNELS = 16,"))
    setup, *_ = guide("faster-program")
    follow([f"cd {shlex.quote(str(folder))}", setup])
    with np.load(path := folder / "stripes/samples.npz") as samples:
        fewer = {name: values[:SAMPLES] for name, values in samples.items()}
    np.savez(path, **fewer)
    return path.parent


def follow_abridged(example, lines):
    shutil.copytree(example, ".", dirs_exist_ok=True)
    return follow(map(abridged, lines))


def check_ci_files(folder):
    assert "| B's speed |" in (folder / "summary.md").read_text(encoding="utf-8")
    assert (folder / "trend/benchmark.json").is_file()


def test_the_program_guide(example):
    text = follow_abridged(example, guide("faster-program")[1:])
    assert "outside ONNX Runtime" in text and f"Of the {SAMPLES} lines that it prints" in text
    assert f"image {SAMPLES - 1}:" in text.rpartition("Report:")[2]
    assert list(Path("faster/best-models").rglob("best.onnx"))


def test_the_quantization_guide(example):
    text = follow_abridged(example, guide("quantize"))
    assert "shows with 95% confidence" in text and "B: The accuracy of the output" in text


def test_the_ci_guide(example):
    assert "History of the results in the folder results" in follow_abridged(example, guide("ci"))
    check_ci_files(Path())


def test_the_rewrite_guide():
    shutil.copytree(ROOT / "examples", "examples")
    page = (ROOT / "docs/guides/rewrite.md").read_text(encoding="utf-8")
    assert f"```python\n{Path('examples/fix.py').read_text()}```" in page
    lines = guide("rewrite")
    # With two calls, no benchmark has the evidence to drop the fix by chance.
    text = follow(f"{briefly(x)} --threads 1" if x.startswith("onnxprof") else x for x in lines)
    assert "Extracted 12 layers" in text and "onnxprof norm/model.onnx --inputs norm/inputs" in text
    assert text.count("What changed: fix.py:group_norm") == 2
    refusal = "The first layer whose output differs is block1/norm/merge (Reshape)"
    assert refusal in text and refusal in " ".join(page.split())
    nodes = onnx.load("groupnorm/fixed/best.onnx").graph.node
    assert [node.op_type for node in nodes].count("InstanceNormalization") == 4


def test_the_readme():
    shutil.copytree(ROOT / "examples", "examples")
    write_program(Path())
    text = follow(map(briefly, installed("README.md")))
    assert re.search(r"Source examples/net.py:\d+", text)
    assert "batch op_type 1 MaxPool" in text and Path("op_types.png").is_file()
    assert Path("tuned/best.py").is_file() and "outside ONNX Runtime" in text
    assert text.endswith(follow(["python app.py"]))


def test_the_guide_for_other_languages():
    model = graphs.save(graphs.mlp(), Path("model.onnx"))
    options = ort.SessionOptions()
    options.enable_profiling = True
    session = ort.InferenceSession(model, options, ["CPUExecutionProvider"])
    for request in range(4):
        (folder := Path(f"samples/{request}")).mkdir(parents=True)
        np.save(folder / "x.npy", x := np.full((1, 64), request, "f"))
        session.run(None, {"x": x})
    Path(session.end_profiling()).rename("trace.json")
    assert "Time per operator type" in follow(map(briefly, guide("other-languages")))
    assert "settings" in json.loads(Path("faster/best.json").read_text())


@pytest.mark.slow
def test_the_first_profile():
    text = follow(map(briefly, installed("docs/getting-started/first-profile.md")))
    assert "at batch 16" in text and "module kind time_ms" in text


@pytest.mark.slow
def test_the_latency_budget_guide():
    profile, *rest = map(briefly, guide("latency-budget"))
    # A p95 needs 20 calls.
    text = follow([profile.replace("--runs 2", "--runs 20"), *rest])
    assert onnxprof.load("candidates").cases["p95_ms"].count() == 6
    assert all(x in text for x in ("peak_rss_mb", "versus B: mobilenet_v3_large", "100 calls/s"))


@pytest.mark.slow
def test_the_slow_layer_guide():
    shutil.copytree(ROOT / "examples", "examples")
    source = Path("examples/net.py").read_text(encoding="utf-8")
    page = (ROOT / "docs/guides/slow-layer.md").read_text(encoding="utf-8")
    assert re.search(r"return x - F.avg_pool2d.*", source)[0] in page
    follow(map(briefly, guide("slow-layer")))
    kernels = onnxprof.load("before").kernels
    (line,) = set(kernels["source"][kernels["op_type"] == "Gather"])
    assert f"Source {line} " in page
    (compared,) = Path("reports").glob("compare-*")
    assert onnxprof.load(compared).comparison["within_limits"].all()


@pytest.mark.slow
def test_the_gpu_guide_on_the_null_device(preload, tmp_path_factory):
    graphs.save(graphs.mlp(), Path("model.onnx"))
    doctor, *lines = map(briefly, guide("gpu"))
    # The null device computes no convolution, so some of doctor's checks must fail on it.
    state = str(tmp_path_factory.mktemp("state"))
    text = follow([f"{doctor} || test $? = 1", *lines], LD_PRELOAD=preload, NULL_GPU_STATE=state)
    assert "cuda starts" in text and "copy_out_ms" in text and "fp16" in text
    assert onnxprof.load("gpu").cases.query("provider == 'cuda'")["idle_ms"].notna().sum() == 3
    assert Path("tuned/best.py").is_file()


def test_every_guide_has_a_test():
    here = Path(__file__).read_text(encoding="utf-8")
    assert [x.stem for x in ROOT.glob("docs/guides/*.md") if f'guide("{x.stem}")' not in here] == []


@pytest.mark.slow
def test_the_guides_work_unabridged_from_a_fresh_install():
    succeeding("git", "clone", "--quiet", ROOT, ".")
    pages = ("faster-program", "quantize", "ci")
    text = follow(line for name in pages for line in steps(f"docs/guides/{name}.md"))
    # Whether a search finds a winner within its budget depends on the load. best.py runs anyway.
    _, _, after_both_searches = text.split("Report: faster/report.html")
    assert "image 1599:" in after_both_searches and "The accuracy of the output" in text
    check_ci_files(Path("stripes"))


@pytest.mark.slow
def test_the_rewrite_guide_works_unabridged_from_a_fresh_install():
    succeeding("git", "clone", "--quiet", ROOT, ".")
    assert "wrong.py:group_norm was refused" in follow(steps("docs/guides/rewrite.md"))
