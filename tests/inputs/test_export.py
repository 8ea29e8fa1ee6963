import subprocess
import sys
from unittest import mock

import pytest

import onnxprof
from onnxprof.errors import InputError
from onnxprof.inputs.sources import exports
from onnxprof.inputs.sources.export_job import ExportJob, cache_path
from onnxprof.runtime.workers.process import WorkerError
from tests.inputs.shortcuts import in_this_process, no_peaks, sources_of  # noqa: F401
from tests.running import quick


@pytest.fixture(scope="module")
def resnet18():
    result = quick("resnet18", opt=["none", "all"], runs=2)
    return result, [result.kernels[result.kernels["case"] == case] for case in result.cases["case"]]


@pytest.mark.e2e
def test_the_export_keeps_every_layer(resnet18):
    result, (plain, _) = resnet18
    counts = plain["op_type"].value_counts()
    assert list(counts[["Conv", "BatchNormalization", "Relu", "Add"]]) == [20, 20, 17, 8]
    assert list(result.cases["macs"]) == [1_814_073_344] * 2
    assert "weights: random" in " ".join(repr(result).split())


@pytest.mark.e2e
def test_fused_kernels_have_their_modules_names(resnet18):
    _, (_, fused) = resnet18
    (kernel,) = fused[fused["layers"].str[0] == "layer4.1.conv1"].itertuples()
    assert kernel.layer_types == ["Conv", "BatchNormalization", "Relu"]
    assert kernel.module == "layer4.1.conv1"
    assert "unknown" not in set(fused["origin"])


@pytest.mark.e2e
@pytest.mark.usefixtures("resnet18")
def test_a_cached_run_does_not_import_torch():
    code = (
        "import sys, onnxprof;"
        "onnxprof.profile('ResNet18', runs=1, warmup=0, threads=1);"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_mistyped_name_gets_the_nearest_and_leaves_nothing(export_cache, monkeypatch):
    # This process imports torch anyway, which is most of a child's time.
    monkeypatch.setattr(exports, "call_in_child", in_this_process)
    with pytest.raises(InputError, match="Did you mean resnet18"):
        sources_of("resnett18")
    assert not list(export_cache.rglob("*resnett18*"))


def test_a_child_that_crashes_is_reported_with_its_model(monkeypatch):
    monkeypatch.setattr(exports, "call_in_child", mock.Mock(side_effect=WorkerError("it crashed")))
    with pytest.raises(InputError, match=r"^vgg11 could not be exported: it crashed\.$"):
        sources_of("VGG11")


def test_the_cache_is_keyed_on_the_weights_content(tmp_path):
    def path(weights, size=None):
        return cache_path(ExportJob("torchvision", "resnet18", weights=weights, size=size))

    paths = {path(None), path("DEFAULT"), path(None, "64x64")}
    for content in (b"one", b"two"):
        (tmp_path / "w.pth").write_bytes(content)
        paths.add(path("w.pth"))
    assert len(paths) == 5


def test_local_weights_are_loaded_and_pickled_objects_are_not(tmp_path):
    import safetensors.torch
    import torch
    import torchvision

    from onnxprof.inputs.sources.torchvision_model import _with_state

    tuned = torchvision.models.squeezenet1_1(num_classes=7)
    state = {f"module.{key}": value for key, value in tuned.state_dict().items()}
    torch.save({"state_dict": state, "epoch": 3}, "tuned.pth")
    safetensors.torch.save_file(tuned.state_dict(), "tuned.safetensors")
    torch.save(tuned, "whole.pth")
    for name in ("tuned.pth", "tuned.safetensors"):
        loaded = _with_state("squeezenet1_1", tmp_path / name)
        assert torch.equal(loaded.classifier[1].weight, tuned.classifier[1].weight)
    with pytest.raises(InputError, match="never loaded"):
        _with_state("squeezenet1_1", tmp_path / "whole.pth")
    with pytest.raises(InputError, match="does not fit resnet18"):
        _with_state("resnet18", tmp_path / "tuned.pth")


@pytest.mark.e2e
@pytest.mark.usefixtures("no_peaks")
def test_a_module_is_profiled_under_its_own_names_and_left_as_it_was():
    import torch

    module = torch.nn.Sequential()
    module.add_module("wide", torch.nn.Linear(8, 32))
    module.add_module("narrow", torch.nn.Linear(32, 2))
    result = onnxprof.profile(
        module, example_inputs=torch.randn(1, 8), batch=[1, 3], provider="cpu", runs=2
    )
    assert list(result.cases["macs"]) == [320, 960]
    assert {"wide", "narrow"} <= set(result.modules["module"])
    assert module.training
