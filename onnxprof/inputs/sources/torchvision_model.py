"""Builds a torchvision model of any family, with pretrained or realistic random weights."""

import inspect
from pathlib import Path
from typing import Any

import torch
from torchvision import models
from torchvision.transforms.functional import pil_modes_mapping

from onnxprof.errors import InputError, choices
from onnxprof.inputs.sources.built_module import Built
from onnxprof.inputs.sources.export_job import ExportJob
from onnxprof.inputs.sources.state_dict import load_state, read_state
from onnxprof.inputs.values import MILD
from onnxprof.results.case import sides

SEED = 0
# BatchNorm's statistics come from this many samples, or half as many if they are large.
STATISTICS_BATCH = 8
FAMILIES = {
    "classification": models,
    "detection": models.detection,
    "segmentation": models.segmentation,
    "video": models.video,
    "flow": models.optical_flow,
}
# A clip has the length for which torchvision publishes its video models' operation counts.
CLIP_FRAMES = 16
# The weights of the optical flow models state no size. This is that of their Sintel frames, padded.
FLOW_SIZE = 440, 1024
# A detector with random weights is made to find this many objects, about as in a photograph.
DETECTIONS = 20


def family_of(name: str) -> str:
    known = {
        model: family for family, part in FAMILIES.items() for model in models.list_models(part)
    }
    if name in models.list_models(models.quantization):
        plain = name.removeprefix("quantized_")
        raise InputError(f"{name} is quantized for PyTorch. Use {plain} --precision int8 instead.")
    if name not in known:
        raise InputError(
            f"{name} is neither a file nor a torchvision model. {choices(name, known)}"
        )
    return known[name]


def preprocessing(job: ExportJob) -> dict[str, Any]:
    """Return the preprocessing that a classifier's weights expect, as `Preprocessing`'s fields."""
    if family_of(job.name) != "classification":
        raise InputError(
            f"Images are only preprocessed for classifiers. Give {job.name} .npz files."
        )
    published = models.get_model_weights(job.name)
    stated = published.__members__.get((job.weights or "").rpartition(".")[2].upper())
    chosen = stated or next(iter(published))
    steps = chosen.transforms()
    return {
        "resize": sides(job.size) if job.size else steps.resize_size,
        "crop": sides(job.size) if job.size else (steps.crop_size * 2)[:2],
        "resample": pil_modes_mapping[steps.interpolation],
        "scale": 1 / 255,
        "mean": steps.mean,
        "std": steps.std,
        "origin": f"torchvision's {chosen.name}",
        # Other weights were not trained on those classes.
        "classes": chosen.meta["categories"] if stated else [],
        "rounds": True,
    }


def build(job: ExportJob) -> Built:
    """Build a model reproducibly, with example inputs at the job's size or else its usual one."""
    family = family_of(job.name)
    module, description, published = _with_weights(job, family)
    if job.size and (options := _size_options(module, sides(job.size))):
        module, description, published = _with_weights(job, family, **options)
    size = sides(job.size) if job.size else _usual_size(module, family, published.transforms())
    if family == "detection" and job.size:
        # A detector first resizes its input, which would undo the sweep.
        resize = module.transform
        resize.min_size, resize.max_size = (min(size),), max(size)
        resize.fixed_size = resize.fixed_size and size[::-1]
    shape = (3, CLIP_FRAMES, *size) if family == "video" else (3, *size)

    def examples(batch: int) -> list[Any]:
        # A detector's work depends on its input, so it is fitted to what a profile will feed it.
        scale = MILD.values[0] if family == "detection" else 1
        return [scale * torch.randn(batch, *shape) for _ in range(2 if family == "flow" else 1)]

    if not job.weights:
        _make_realistic(module, examples(STATISTICS_BATCH // (1 + (family != "classification"))))
    inputs = examples(1)
    if family != "detection":
        return Built(job.name, module, inputs, description)
    if not job.weights:
        _make_detect(module, inputs[0])
    return Built(job.name, module, inputs, description, ["images"], by_tracing=True)


def _with_weights(job: ExportJob, family: str, **options: Any) -> tuple[Any, str, Any]:
    """Return the model, a description of its weights, and the nearest published weights."""
    torch.manual_seed(SEED)
    name, published = job.name, models.get_model_weights(job.name)
    if family in ("detection", "segmentation"):
        # By default these download a pretrained backbone.
        options["weights_backbone"] = None
    # The first weights are the original ones, for the size that the architecture was built for.
    chosen = next(iter(published))
    if not job.weights:
        return models.get_model(name, **options), "random (seeded)", chosen
    if (path := Path(job.weights)).is_file():
        return _with_state(name, path, **options), f"from {path.name}", chosen
    members = published.__members__
    if (chosen := members.get(job.weights.rpartition(".")[2].upper())) is None:
        raise InputError(f"--weights {path} is not for {name}. {choices(job.weights, members)}")
    try:
        module = models.get_model(name, weights=chosen, progress=False, **options)
    except OSError as error:
        raise InputError(
            f"Could not download {chosen.url} ({error}). Fetch it yourself and pass the file to "
            "--weights, or leave --weights out to use random ones."
        ) from error
    return module, f"torchvision's {chosen.name}", chosen


def _size_options(module: Any, size: tuple[int, int]) -> dict[str, Any]:
    """Return the arguments that build a model for a size, if its weights' shapes depend on that."""
    parameters = inspect.signature(type(module)).parameters
    options = {"image_size": size[0], "input_size": size}
    return {name: value for name, value in options.items() if name in parameters}


def _usual_size(module: Any, family: str, steps: Any) -> tuple[int, ...]:
    if family == "detection":
        return tuple(module.transform.fixed_size or module.transform.min_size[-1:] * 2)
    if family == "flow":
        return FLOW_SIZE
    stated = steps.resize_size if family == "segmentation" else steps.crop_size
    return tuple([getattr(module, "image_size", stated[0])] * 2)


def _make_realistic(module: Any, examples: list[Any]) -> None:
    """Give a randomly initialized module nonzero biases and real BatchNorm statistics.

    Fresh weights give outputs from 1e-14 to 1e7, and the runtime drops all-zero biases.
    """
    norms = [m for m in module.modules() if isinstance(m, torch.nn.modules.batchnorm._BatchNorm)]
    with torch.no_grad():
        for parameter in module.parameters():
            if not parameter.any():
                parameter.normal_(std=0.02)
        module.eval()
        for norm in norms:
            norm.momentum = 1.0
            norm.train()
        if norms:
            module(*examples)
        module.eval()


def _make_detect(module: Any, image: Any) -> None:
    """Set the score threshold of a random detector, whose heads would otherwise have no work."""
    head = getattr(module, "roi_heads", module)
    usual = head.detections_per_img
    head.score_thresh, head.detections_per_img = 0.0, DETECTIONS + 1
    with torch.no_grad():
        head.score_thresh = float(module(image)[0]["scores"][-2:].mean())
    head.detections_per_img = usual


def _with_state(name: str, path: Path, **options: Any) -> Any:
    state = read_state(path)
    module = models.get_model(name, **options)
    # A fine-tuned classifier has its own number of classes, which its last bias gives away.
    last = next(reversed(module.state_dict()))
    if last in state and state[last].shape != module.state_dict()[last].shape:
        module = models.get_model(name, num_classes=len(state[last]), **options)
    load_state(module, state, path, name)
    return module
