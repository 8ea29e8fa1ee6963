"""Builds a transformers model from its hub repository, using only the library's own code."""

import inspect
from pathlib import Path
from typing import Any

import torch
import transformers

from onnxprof.errors import InputError, first_line
from onnxprof.extras import require_extra
from onnxprof.inputs.hints import stated_image
from onnxprof.inputs.sources.built_module import Built
from onnxprof.inputs.sources.export_job import ExportJob
from onnxprof.inputs.sources.file_names import read_configs
from onnxprof.inputs.workload import Guess
from onnxprof.results.case import sides

# The lengths of the examples. These axes stay free, and differ so that they are not taken for one.
TOKENS, DECODER_TOKENS, SAMPLES = 24, 7, 16_000
_FREE = {"input_ids": "sequence", "attention_mask": "sequence", "token_type_ids": "sequence"}
_FREE |= {"decoder_input_ids": "decoder_sequence", "input_values": "samples"}
# A checkpoint may lack a pooler or a mask token. If it lacks more weights, it is of another model.
MISSING = 0.05
_YOURSELF = "Export it yourself and pass the .onnx file."


def build(job: ExportJob) -> Built:
    module = _load(job)
    torch.manual_seed(0)
    parameters = inspect.signature(module.forward).parameters
    inputs = _examples(job, module, parameters)
    if job.size and "pixel_values" not in inputs:
        raise InputError(f"--size needs an image input. {job.name} has none.")
    free = {name: {1: _FREE[name]} for name in inputs if name in _FREE}
    # The export is one pass over the whole input, without a key-value cache.
    flags = {"use_cache": False, "interpolate_pos_encoding": bool(job.size)}
    inputs |= {name: value for name, value in flags.items() if name in parameters}
    return Built(job.name, module, inputs, "the repository's", free_axes=free)


def _load(job: ExportJob) -> Any:
    transformers.logging.set_verbosity_error()
    try:
        config = transformers.AutoConfig.from_pretrained(job.origin, trust_remote_code=False)
        module, loaded = _class_of(config, job.name).from_pretrained(
            job.origin,
            trust_remote_code=False,
            # A config can name attention kernels on the hub, which are code too.
            attn_implementation="eager",
            dtype=torch.float32,
            output_loading_info=True,
        )
    except InputError:
        raise
    except ImportError as error:
        # Some models, such as DETR, take their backbone from timm.
        if "timm" in str(error):
            require_extra("timm", f"Exporting {job.name}")
        cause = first_line(error).partition(". ")[0]
        raise InputError(
            f"transformers lacks a package to build {job.name}: {cause}. Install it into "
            "onnxprof's environment."
        ) from error
    except Exception as error:
        cause = first_line(error)
        raise InputError(
            f"transformers {transformers.__version__} cannot build {job.name}: {cause}. {_YOURSELF}"
        ) from error
    sizes = {name: weight.numel() for name, weight in module.named_parameters()}
    if sum(sizes.get(name, 0) for name in loaded["missing_keys"]) > MISSING * sum(sizes.values()):
        kind = type(module).__name__
        raise InputError(f"The weights of {job.name} are not those of a {kind}. {_YOURSELF}")
    return module


def _class_of(config: Any, name: str) -> Any:
    """Return the library's class that a config names, or else the one for its model type."""
    for kind in (getattr(transformers, text, None) for text in config.architectures or ()):
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind
    if getattr(config, "auto_map", None):
        raise InputError(f"{name} needs its own code, which onnxprof never runs. {_YOURSELF}")
    return transformers.AutoModel


def _examples(job: ExportJob, module: Any, parameters: Any) -> dict[str, Any]:
    """Make an example of each input that the model needs, by the library's names for them."""
    config, main = module.config, module.main_input_name
    stated = read_configs(Path(job.origin, "model.onnx"))
    inputs: dict[str, Any] = {}

    def tokens(count: int) -> Any:
        # The lowest ids are special tokens, such as padding.
        return torch.randint(4, min(stated.get("vocab_size", 100), 100), (1, count))

    takes_both = "input_ids" in parameters and "pixel_values" in parameters
    is_multimodal = takes_both and hasattr(config, "vision_config")
    if main == "input_ids" or is_multimodal:
        ids = inputs["input_ids"] = tokens(TOKENS)
        if isinstance(end := stated.get("eos_token_id"), int):
            # Some heads read the position of the closing token.
            ids[:, -1] = end
        if "attention_mask" in parameters:
            inputs["attention_mask"] = torch.ones_like(ids)
        if "token_type_ids" in parameters and stated.get("type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = torch.zeros_like(ids)
    if main == "pixel_values" or is_multimodal:
        usual = stated_image(stated) or [Guess.image]
        size = sides(job.size) if job.size else (usual[0], usual[-1])
        frames = [stated["num_frames"]] if "num_frames" in stated else []
        inputs["pixel_values"] = torch.randn(1, *frames, stated.get("num_channels", 3), *size)
    elif main == "input_values":
        # A spectrogram model has this name for its input too.
        shape = [stated["max_length"], stated["num_mel_bins"]] if "num_mel_bins" in stated else []
        inputs[main] = torch.randn(1, *(shape or [SAMPLES]))
    elif main == "input_features" and "num_mel_bins" in stated:
        inputs[main] = torch.randn(1, stated["num_mel_bins"], 2 * config.max_source_positions)
    if not inputs:
        raise InputError(f"onnxprof cannot generate the {main} that {job.name} takes. {_YOURSELF}")
    if config.is_encoder_decoder and "decoder_input_ids" in parameters:
        inputs["decoder_input_ids"] = tokens(DECODER_TOKENS)
    return inputs
