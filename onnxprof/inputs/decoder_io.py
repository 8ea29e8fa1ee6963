"""Works out what each input and output of a decoder is for, so that it can generate tokens."""

import re
from pathlib import Path
from typing import Any

from onnxprof.errors import InputError
from onnxprof.graph.model import Model, open_model
from onnxprof.inputs.declared import Declared, declared_inputs
from onnxprof.inputs.dimensions import assign_dimensions, is_cache
from onnxprof.inputs.sources.file_names import read_configs, related_files
from onnxprof.runtime.session_config import GenerationSpec
from onnxprof.text import named, some

# What an input is for, by its name. The first that matches counts.
_USES = {
    "has_cache": "use_cache",
    "encoder_mask": "encoder.*masks?",
    "states": "encoder.*(states?|outputs?)",
    "mask": "masks?",
    "cache_positions": "cache_positions?",
    "positions": "positions?",
    "segments": "token_types?",
    "logits_to_keep": "logits_to_keep",
    "ids": "ids|tokens?",
}
_COMPANIONS = {
    "encoder": "its encoder, encoder_model.onnx",
    "first": "the decoder for its first token, decoder_model.onnx",
}


def use_of(name: str) -> str:
    return next((use for use, pattern in _USES.items() if named(name, pattern)), "")


def caches_of(model: Model) -> list[Declared]:
    inputs = declared_inputs(model)
    return [declared for declared in inputs if is_cache(declared.name, declared.dims or [])]


def generation_for(model: Model, scratch: Path) -> GenerationSpec:
    """Work out how to run a decoder in a loop. The caller still has to set the token count."""
    inputs, cache, companions = {"decoder": _inputs(model)}, _cache(model), {}
    uses = {use for use, _ in inputs["decoder"].values()}
    crossed = not all(grows for *_, grows in cache.values())
    # Such a decoder only reads the encoder's part of the cache, and another has to fill it.
    if "has_cache" not in uses and (crossed or "first" in related_files(model.source)):
        companions["first"] = _companion(model, "first", scratch)
        inputs["first"] = _inputs(companions["first"])
    config = read_configs(model.source)
    wiring = {
        "inputs": inputs,
        "ids": next(name for name, (use, _) in inputs["decoder"].items() if use == "ids"),
        "logits": _logits(model, cache),
        "shared": config.get("past_present_share_buffer") is True and can_share(model),
    }
    if crossed or "states" in uses:
        encoder = companions["encoder"] = _companion(model, "encoder", scratch)
        names = (declared.name for declared in declared_inputs(encoder))
        start = config.get("decoder_start_token_id")
        wiring |= {
            "states": encoder.outline.graph.output[0].name,
            "encoder_mask": next((name for name in names if named(name, "masks?")), None),
            "start": start if isinstance(start, int) else 0,
        }
    return GenerationSpec(wiring | {"cache": cache}, 0, companions)


def can_share(model: Model) -> bool:
    """Return whether only GroupQueryAttention reads the cache, so it can be updated in place."""
    readers = [model.graph.consumers.get(cache.name, []) for cache in caches_of(model)]
    return bool(readers) and all(
        len(nodes) == 1 and nodes[0].op == "GroupQueryAttention" and not nodes[0].owner
        for nodes in readers
    )


def _cannot(model: Model, why: str, fix: str) -> InputError:
    return InputError(f"{model.name} cannot generate: {why}. {fix}, or remove --generate.")


def _companion(model: Model, role: str, scratch: Path) -> Model:
    if not (path := related_files(model.source).get(role)):
        fix = "Keep the files of the export in one folder, under their own names"
        raise _cannot(model, f"it needs {_COMPANIONS[role]}", fix)
    return open_model(path, model.name, scratch)


def _inputs(model: Model) -> dict[str, list[str]]:
    """Return the role and the dtype of each input of a decoder, other than its key-value cache."""
    caches = caches_of(model)
    plain = [declared for declared in declared_inputs(model) if declared not in caches]
    inputs = {declared.name: [use_of(declared.name), declared.dtype.name] for declared in plain}
    if not any(use == "ids" and "int" in dtype for use, dtype in inputs.values()):
        why = f"it takes no token ids, only {some(inputs, 4)}"
        raise _cannot(model, why, "Give a decoder that has input_ids")
    if unknown := [name for name, (use, _) in inputs.items() if not use]:
        why = f"it is not known what to feed {some(unknown)} at each step"
        raise _cannot(model, why, "Export it with optimum-onnx or onnxruntime-genai")
    return inputs


def _cache(model: Model) -> dict[str, list[Any]]:
    """Map each KV cache input to [the output that updates it, shape, dtype, whether it grows]."""
    if not (caches := caches_of(model)):
        fix = (
            "For an encoder-decoder, give its whole folder. Otherwise export the decoder with a "
            "task that ends in -with-past"
        )
        raise _cannot(model, "it takes no key-value cache", fix)
    axes = assign_dimensions(declared_inputs(model), model.graph, {}, True, True)
    outputs = [value.name for value in model.outline.graph.output]
    renewing = [name for name in outputs if named(name, "present|new|cache|past")]
    cache = {}
    for place, past in enumerate(caches):
        grows = not named(past.name, "encoder|cross")
        names = [re.sub(old, "present", past.name) for old in ("past_key_values", "past")]
        in_order = renewing[place : place + 1] if len(renewing) == len(caches) else []
        present = next((name for name in [*names, *in_order] if name in outputs), None)
        if not present and grows:
            why = f"no output gives the next value of {past.name}"
            raise _cannot(model, why, "Export it with its new cache")
        shape = [a.size or ("batch" if a.role == "batch" else "length") for a in axes[past.name]]
        if shape.count("length") != 1:
            why = f"{past.name} has the shape {past.dims}, which does not say which axis grows"
            raise _cannot(model, why, "Export it with a fixed number and size of heads")
        cache[past.name] = [present or names[0], shape, past.dtype.name, grows]
    return cache


def _logits(model: Model, cache: dict[str, list[Any]]) -> str:
    outputs = [value.name for value in model.outline.graph.output]
    others = [name for name in outputs if name not in {entry[0] for entry in cache.values()}]
    scores = [name for name in others if named(name, "logits?|scores?|prob(abilitie)?s")]
    if not scores and (len(others) != 1 or named(others[0], "hidden|states?")):
        raise _cannot(model, "it returns no logits", "Export it with its language-model head")
    return str((scores or others)[0])
