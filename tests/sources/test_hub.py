from pathlib import Path

import huggingface_hub
import onnx
import pytest

from onnxprof.errors import InputError
from onnxprof.sources.hub import hub_files
from tests import graphs
from tests.running import quick


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """A repository on disk. Like the real client, this links what is asked for into a cache."""
    remote, cache = Path("remote").absolute(), Path("models--owner--tiny/snapshots/0f").absolute()
    graphs.save(graphs.mlp(), remote / "onnx/model_q4.onnx")
    onnx.save(graphs.mlp(), remote / "onnx/model.onnx", save_as_external_data=True, location="data")

    def download(repository, file):
        if repository != "owner/tiny" or not (remote / file).is_file():
            raise OSError("404")
        (cache / file).parent.mkdir(parents=True, exist_ok=True)
        (cache / file).symlink_to(remote / file)
        return str(cache / file)

    files = [str(path.relative_to(remote)) for path in remote.rglob("*.*")]
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: files)


def test_a_repository_gives_its_plain_model_with_its_external_data():
    assert hub_files("hf://owner/tiny") == ["hf://owner/tiny/onnx/model.onnx"]
    cases = quick("hf://owner/tiny").cases
    assert (cases["model"][0], cases["status"][0]) == ("tiny", "ok")


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://owner", "not a hub address"),
        ("hf://owner/tiny/../x.onnx", "not a hub address"),
        ("hf://owner/tiny/other", "no model at other"),
        ("hf://owner/gone/model.onnx", "Cannot get .* 404"),
    ],
)
def test_a_wrong_address_gets_its_cause(address, message):
    with pytest.raises(InputError, match=message):
        quick(address)
