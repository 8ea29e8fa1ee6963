"""Builds a timm model from the config and the weights of its hub repository."""

import inspect

import timm
import torch

from onnxprof.errors import InputError
from onnxprof.inputs.sources.built_module import Built
from onnxprof.inputs.sources.export_job import ExportJob
from onnxprof.results.case import sides


def build(job: ExportJob) -> Built:
    source = f"local-dir:{job.origin}"
    try:
        module = timm.create_model(source, pretrained=True, exportable=True)
        if job.size and "img_size" in inspect.signature(type(module)).parameters:
            # timm then resamples the position embeddings.
            size = sides(job.size)
            module = timm.create_model(source, pretrained=True, exportable=True, img_size=size)
    except (RuntimeError, ValueError, TypeError, KeyError, AssertionError) as error:
        raise InputError(
            f"timm {timm.__version__} cannot build {job.name}: {str(error).rstrip('.')}. Upgrade "
            "timm, or export the model yourself and pass the .onnx file."
        ) from error
    channels, *usual = module.pretrained_cfg["input_size"]
    torch.manual_seed(0)
    image = torch.randn(1, channels, *(sides(job.size) if job.size else usual))
    return Built(job.name, module, [image], "the repository's")
