"""The user's own modules, hub repositories without ONNX, and torchvision's other families."""

import json
import sys
import textwrap
from pathlib import Path

import huggingface_hub
import numpy as np
import onnx
import pytest

from onnxprof import extras
from onnxprof.errors import InputError
from onnxprof.inputs.sources import exports
from onnxprof.inputs.sources.export_job import ExportJob, job_for
from onnxprof.inputs.sources.model_files import module_file
from onnxprof.results.recording import Source
from onnxprof.results.settings import Settings
from onnxprof.runtime.context import Context
from tests.inputs.shortcuts import in_this_process, no_peaks, sources_of  # noqa: F401
from tests.running import quick

pytestmark = [pytest.mark.extra, pytest.mark.usefixtures("no_peaks")]
NET = """
import torch
from neighbor import WIDTH

class Net(torch.nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.stem = torch.nn.Conv2d(3, width, 1)
    def forward(self, x):
        return self.stem(x)

class Text(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(9, 4)
    def forward(self, src, scale=None):
        return self.table(src)

class Heads(Net):
    def forward(self, x):
        y = self.stem(x)
        return {"boxes": y.sin(), "pair": (y.cos(), y.exp()), "x": y.relu(), "scores": y.tanh()}

def needs(width):
    return Net(width)

def fails():
    return 1 / 0

number, video = lambda: 3, torch.nn.Sequential(torch.nn.Conv3d(3, 4, 1, bias=False))
if __name__ == "__main__":
    raise SystemExit("training started")
"""


@pytest.fixture
def net():
    Path("project").mkdir()
    Path("project/neighbor.py").write_text("WIDTH = 8\n")
    Path("project/net.py").write_text(textwrap.dedent(NET))


@pytest.fixture
def here(monkeypatch):
    """Export in this process, and undo what importing the user's file does to it."""
    monkeypatch.setattr(exports, "call_in_child", in_this_process)
    for name in ("path", "argv"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)
    yield
    for name in ("net", "neighbor"):
        sys.modules.pop(name, None)


@pytest.mark.e2e
@pytest.mark.usefixtures("net")
def test_a_class_is_exported_at_each_size_and_its_folder_is_left_alone():
    result = quick("project/net.py:Net", shape={"x": [2, 3, 5, 5]}, size=[8, "8x16"])
    assert list(result.cases["macs"]) == [2 * pixels * 24 for pixels in (64, 128)]
    assert set(result.cases["model"]) == {"Net"} and "stem" in set(result.modules["module"])
    assert sorted(path.name for path in Path("project").iterdir()) == ["neighbor.py", "net.py"]


@pytest.mark.e2e
@pytest.mark.usefixtures("net", "here")
def test_a_modules_inputs_may_be_integers_have_any_name_or_vary_in_length():
    Path("samples").mkdir()
    for length in (3, 7):
        np.savez(f"samples/{length}", src=np.ones((1, length), int), label=[1])
    assert set(quick("project/net.py:Text", inputs="samples").samples["shapes"]) == {
        "src 1×3",
        "src 1×7",
    }
    (fed,) = quick("project/net.py:Text", shape={"src": [1, 5]})._recording.measurements[0].inputs
    assert (fed.dtype, fed.shape) == ("int64", [1, 5])
    assert quick("project/net.py:video", shape={"clip": [1, 3, 2, 2, 2]}).cases["macs"][0] == 96


@pytest.mark.usefixtures("net", "here")
@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("project/net.py", {}, r"net\.py:NAME"),
        ("project/nets.py:Net", {}, "does not exist"),
        ("project/net.py:Nt", {}, "Did you mean Net"),
        ("project/net.py:Net", {}, "--shape x=SHAPE"),
        ("project/net.py:Net", {"x": [1, 5, 4, 4]}, "does not run in PyTorch on .* 1x5x4x4"),
        ("project/net.py:Text", {"src": [1, 2], "scal": [1]}, "Did you mean scale"),
        ("project/net.py:needs", {}, "cannot be called without arguments"),
        ("project/net.py:fails", {}, r"failed at .*net.py:\d+: ZeroDivisionError"),
        ("project/net.py:number", {}, "gives a value of type int"),
    ],
)
def test_a_module_that_cannot_be_built_gets_the_cause_and_the_fix(name, shape, message):
    with pytest.raises(InputError, match=message):
        quick(name, shape=shape)


@pytest.mark.usefixtures("net")
def test_size_resizes_only_the_images_and_never_the_users_data():
    import torch

    from onnxprof.inputs.sources.built_module import Built

    shapes = [(1, 3, 8, 8), (1, 8, 8, 3), (1, 64, 4, 4), (1, 8)]
    built = Built("net", None, list(map(torch.ones, shapes)), "").at_size("16x32")
    assert [x.shape for x in built.inputs] == [(1, 3, 16, 32), (1, 16, 32, 3), *shapes[2:]]
    np.savez("x", x=np.ones((1, 3, 8, 8)))
    with pytest.raises(InputError, match="their own resolution"):
        quick("project/net.py:Net", inputs="x.npz", size=16)


@pytest.mark.usefixtures("net")
def test_two_modules_with_the_same_export_are_each_built_for_pytorch(monkeypatch):
    monkeypatch.setattr(exports, "call_in_child", lambda *_, **__: None)
    sources = (Source(name, f"project/net.py:{name}", "m.onnx", "same") for name in ("a", "b"))
    assert len({module_file(source, Settings(), Context(Path())) for source in sources}) == 2


def output_names(model, **options):
    (source,) = sources_of(model, **options)
    return [value.name for value in onnx.load(source.file).graph.output]


@pytest.mark.usefixtures("here", "net")
def test_outputs_are_named_after_their_keys_unless_that_name_is_taken():
    names = output_names("project/net.py:Heads", shape={"x": (1, 3, 4, 4)})
    assert names == ["boxes", "cos", "exp", "relu", "scores"]


@pytest.fixture
def repository(monkeypatch, tmp_path):
    """The folder of a hub repository, whose files are downloaded only if they are asked for."""
    remote, snapshot = tmp_path / "remote", tmp_path / f"snapshots/{tmp_path.name}"

    def download(_, file, revision):
        snapshot.mkdir(parents=True, exist_ok=True)
        (snapshot / file).write_bytes((remote / file).read_bytes())
        return str(snapshot / file)

    remote.mkdir()
    (remote / "modeling.py").write_text("open('ran', 'w')\nclass Own: ...\n")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(
        huggingface_hub, "list_repo_files", lambda _, revision: [p.name for p in remote.iterdir()]
    )
    yield remote
    assert not Path("ran").exists() and not (snapshot / "modeling.py").exists()


@pytest.mark.e2e
@pytest.mark.usefixtures("here")
def test_a_transformers_repository_is_exported_with_one_batch_and_one_sequence_axis(repository):
    import transformers

    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 20}
    config = transformers.BertConfig(num_hidden_layers=1, max_position_embeddings=64, **sizes)
    config.auto_map = {"AutoModel": "modeling.Own"}
    transformers.BertForSequenceClassification(config).save_pretrained(repository)
    result = quick("hf://owner/tiny", batch=2)
    assert [fed.shape for fed in result._recording.measurements[0].inputs] == [[2, 64]] * 3
    assert "classifier" in set(result.modules["module"])
    assert output_names("hf://owner/tiny") == ["logits"]


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize(
    ("package", "message"),
    [("timm", "needs timm.* install timm$"), ("other", r"the other library\. Install it into")],
)
def test_a_package_that_transformers_lacks_is_named(repository, monkeypatch, package, message):
    import transformers

    def lacking(*_, **__):
        raise ImportError(f"\nIt requires the {package} library. You can get it with pip:\n`pip`")

    transformers.BertConfig().save_pretrained(repository)
    (repository / "model.safetensors").touch()
    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", lacking)
    monkeypatch.setattr(extras, "find_spec", lambda name: name != "timm")
    with pytest.raises(InputError, match=message):
        sources_of("hf://owner/tiny")


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["OwnBert"], "auto_map": {"AutoModel": "modeling.Own"}}, "never runs"),
        ({"num_hidden_layers": 3}, "not those of a BertModel"),
    ],
)
def test_another_model_is_never_built_in_the_place_of_the_repositorys(repository, changes, message):
    import transformers

    config = transformers.BertConfig(num_hidden_layers=1, hidden_size=12, vocab_size=20)
    transformers.BertModel(config).save_pretrained(repository)
    path = repository / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InputError, match=message):
        sources_of("hf://owner/tiny")


@pytest.mark.e2e
@pytest.mark.usefixtures("here")
def test_a_timm_repository_is_exported_at_the_size_that_is_asked_for(repository):
    import timm

    options = {"depth": 1, "embed_dim": 8, "num_heads": 2}
    module = timm.create_model("vit_tiny_patch16_224", **options)
    timm.models.save_for_hf(module, repository, model_args=options, safe_serialization=True)
    (fed,) = quick("hf://owner/tiny", size=32)._recording.measurements[0].inputs
    assert fed.shape == [1, 3, 32, 32]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "own", "auto_map": {"AutoConfig": "modeling.Own"}}, "never runs"),
        ({"model_type": "bert", "quantization_config": {"bits": 4}}, "quantized for PyTorch"),
        ({"model_type": "bert"}, "nor PyTorch weights"),
        ({"layers": 3}, "not for timm or transformers"),
    ],
)
def test_a_repository_that_cannot_be_exported_is_refused_at_once(repository, config, message):
    (repository / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        sources_of("hf://owner/tiny")


def test_one_message_names_all_that_an_export_lacks(repository, monkeypatch):
    (repository / "config.json").write_text(json.dumps({"model_type": "bert"}))
    monkeypatch.setattr(extras, "find_spec", lambda name: name not in ("torch", "transformers"))
    with pytest.raises(InputError, match=r"needs transformers.* install transformers torch$"):
        sources_of("hf://owner/tiny")


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("inception_v3", [(1, 3, 299, 299)]),
        ("ssdlite320_mobilenet_v3_large", [(1, 3, 320, 320)]),
        ("lraspp_mobilenet_v3_large", [(1, 3, 520, 520)]),
        ("mc3_18", [(1, 3, 16, 112, 112)]),
        ("raft_small", [(1, 3, 440, 1024)] * 2),
    ],
)
def test_each_family_has_its_usual_input(name, shapes, monkeypatch):
    from onnxprof.inputs.sources import torchvision_model

    monkeypatch.setattr(torchvision_model, "_make_realistic", lambda *_: None)
    monkeypatch.setattr(torchvision_model, "_make_detect", lambda *_: None)
    assert [
        x.shape for x in torchvision_model.build(ExportJob("torchvision", name)).inputs
    ] == shapes


@pytest.mark.e2e
@pytest.mark.usefixtures("here")
def test_a_detector_is_exported_with_its_post_processing():
    result = quick("ssdlite320_mobilenet_v3_large", size=96)
    assert "NonMaxSuppression" in set(result.kernels["op_type"])


def test_detections_match_in_any_order_but_not_with_other_boxes():
    boxes, scores = np.arange(40.0).reshape(10, 4) + 1, np.linspace(0.9, 0.5, 10)
    assert exports._same_detections([boxes[:0:-1], scores[:0:-1]], [boxes, scores])
    assert not exports._same_detections([boxes[::-1], scores], [boxes, scores])
    assert not exports._same_detections([boxes[:0], scores[:0]], [boxes, scores])


def test_several_models_are_exported_by_one_process(monkeypatch):
    calls = []
    monkeypatch.setattr(exports, "call_in_child", lambda _, given, *__, **___: calls.append(given))
    with pytest.raises(FileNotFoundError):
        sources_of("vgg11", "alexnet")
    assert [[job["name"] for job in call["jobs"]] for call in calls] == [["vgg11", "alexnet"]]


@pytest.mark.e2e
@pytest.mark.usefixtures("here")
def test_each_layer_has_its_line_and_the_model_holds_none():
    lines = [
        "import torch",
        "def helper(x):",
        "    return x.cumsum(1)",
        "class Net(torch.nn.Module):",
        "    def __init__(self):",
        "        super().__init__()",
        "        self.body = torch.nn.Sequential(torch.nn.Linear(4, 4))",
        "    def forward(self, x):",
        "        return helper(self.body(x))",
    ]
    Path("net.py").write_text("\n".join(lines))
    result = quick("net.py:Net", shape={"x": [1, 4]})
    texts = dict(zip(result.lines["source"], result.lines["source_code"], strict=True))
    assert texts == {"net.py:3": lines[2].strip(), "net.py:9": lines[8].strip()}
    assert result._recording.measurements[0].kernels[0].source_lines[1][0] == "net.py:7"
    settings, context = Settings(shape={"x": (1, 4)}), Context(Path.cwd())
    (export,) = exports.export_all([job_for("net.py:Net", settings, context)], context)
    assert b"helper" not in export.read_bytes() and b"net.py" not in export.read_bytes()
