from pathlib import Path

import huggingface_hub
import onnx
import pytest

from onnxprof.errors import InputError
from onnxprof.inputs.sources.hub import hub_files
from tests import graphs
from tests.inputs.shortcuts import sources_of
from tests.running import quick


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """A repository on disk. Like the real client, this links what is asked for into a cache."""
    asked = []
    remote, cache = Path("remote").absolute(), Path("models--owner--tiny/snapshots/0f").absolute()
    graphs.save(graphs.mlp(), remote / "onnx/model_q4.onnx")
    onnx.save(graphs.mlp(), remote / "onnx/model.onnx", save_as_external_data=True, location="data")

    def download(repository, file, revision):
        asked.append(revision)
        if repository != "owner/tiny" or not (remote / file).is_file():
            raise OSError("404")
        (cache / file).parent.mkdir(parents=True, exist_ok=True)
        (cache / file).symlink_to(remote / file)
        return str(cache / file)

    files = [str(path.relative_to(remote)) for path in remote.rglob("*.*")]
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _, revision: files)
    return asked


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/3"])
def test_a_revision_is_passed_on_and_the_bars_are_left_as_they_were(hub, revision):
    from huggingface_hub.utils import are_progress_bars_disabled

    before = are_progress_bars_disabled()
    (source,) = sources_of(f"hf://owner/tiny@{revision}")
    assert Path(source.file).is_file()
    assert set(hub) == {revision}
    assert are_progress_bars_disabled() == before


def test_a_cached_repository_is_listed_offline(monkeypatch):
    def offline(*_, **__):
        raise OSError("offline")

    monkeypatch.setattr(huggingface_hub, "list_repo_files", offline)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path("cache").absolute()))
    folder = Path("cache/models--owner--tiny")
    graphs.save(graphs.mlp(), folder / "snapshots/0f/onnx/model.onnx")
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text("0f")
    assert hub_files("hf://owner/tiny") == ["hf://owner/tiny/onnx/model.onnx"]
    with pytest.raises(InputError, match="client says: offline"):
        hub_files("hf://owner/tiny@other")


def test_a_repository_gives_its_plain_model_with_its_external_data():
    assert hub_files("hf://owner/tiny") == ["hf://owner/tiny/onnx/model.onnx"]
    (source,) = sources_of("hf://owner/tiny")
    assert (source.name, Path(source.file).with_name("data").is_file()) == ("tiny", True)


@pytest.mark.e2e
def test_a_model_whose_files_are_links_into_the_cache_runs():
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
        sources_of(address)
