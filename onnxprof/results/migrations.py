"""Rewrites a decoded `profile.json` of an older format version as one of the current version.

No other module knows that there were older formats.
"""

from pathlib import Path
from typing import Any

import msgspec

from onnxprof.results.case import Case
from onnxprof.results.recording import FORMAT_VERSION
from onnxprof.results.settings import Settings
from onnxprof.runtime.devices.providers import provider_named
from onnxprof.runtime.session_config import config_for

# Up to version 3, this reason was the only sign that the time had run out.
_OUT_OF_TIME = "--budget ran out"


def _from_version_1(document: dict[str, Any]) -> None:
    """Upgrade format 1 to 2: split `variant` into three fields, and mark pending cases."""
    for measurement in document.get("measurements", []):
        case = measurement["case"]
        words = case.pop("variant", "").split()
        if document["kind"] == "compare" and words:
            case["side"] = words.pop(0)
        if words:
            case["pass_" if "operator" in measurement else "phase"] = words[0]
        measurement.setdefault("status", "skipped")
        if measurement.get("reason") == "not measured: the run ended first":
            measurement |= {"status": "pending", "reason": ""}


def _from_version_2(document: dict[str, Any]) -> None:
    """Upgrade format 2 to 3: replace a tuned program's `witnesses` with `checked_by` and notes.

    `witnesses` listed the checks that caught a trial run with deliberately wrong model outputs.
    """
    if not (proof := document.get("proof")):
        return
    witnesses = proof.pop("witnesses", {})
    lines = (proof.get("difference") or {}).get("lines", 0)
    used = {"check": bool(proof.get("check")), "output": lines > 0}
    edits = proof.get("edits", [])
    changed = [witnesses[edit["model"]] for edit in edits if edit["model"] in witnesses]
    # A program that printed over three lines, and failed on the wrong outputs, counted as checked.
    changed = [["output"] if seen == ["failure"] and lines > 3 else seen for seen in changed]
    if edits and not any(used.keys().isdisjoint(seen) for seen in changed):
        noticed = set().union(*changed)
        proof["checked_by"] = [way for way in used if (way in noticed if changed else used[way])]
    words = {"output": "the printed output", "check": "--check", "failure": "a failed run"}
    document.setdefault("notes", []).extend(
        f"A run with deliberately wrong outputs of {model} was noticed by "
        f"{' and '.join(words[name] for name in seen) or 'nothing'}."
        for model, seen in witnesses.items()
    )


# Version 3 saved only an experiment's key. These are the words for each, by its effect.
_CHANGES = {
    "exact": {
        "batch_steps": "with all the steps batched into one",
        "scan_outputs": "with the steps' results as the Loop's scan output",
        "merge_copies": "with the copies merged into one batched subgraph",
        "denormals_as_zero": "with the weights under 1e-30 set to 0",
        "power_as_products": "written with products and square roots",
        "plain_arithmetic": "written in plain arithmetic",
        "top_one_as_argmax": "written as ArgMax or ArgMin",
        "rank_first": "written before the function that keeps the order of the values",
        "integers_as_floats": "written in 64-bit floats, which hold its integers exactly",
        "axis_last": "written with its axis moved to the end",
        "axis_first": "written with its axis moved to the front",
        "softmax_across_rows": "written in plain arithmetic, which runs across "
        "all its short rows at once",
        "transpose_in_steps": "written as steps that each move one axis",
        "longer_runs": "written with its smaller operand repeated beforehand",
        "moves_as_one": "written as one Gather, or as nothing where the moves undo each other",
        "resize_as_repeats": "written as plain repetition by a whole factor",
        "whole_rows": "written for whole rows, without the expanded index",
        "one_hot_as_gather": "written as a Gather of rows, without the one-hot vectors",
        "cut_first": "written with the cut made first, so that nothing is "
        "computed only to be dropped",
        "line_as_plane": "written over two axes, with a height of 1",
        "volume_as_planes": "written over two axes at a time",
        "pool_by_axis": "written as one pool for each axis",
        "sub_pixel_convolution": "written as a convolution whose channels are then interleaved",
        "filter_by_axis": "written as one filter for each axis, of which its "
        "weights are the product",
        "wider_groups": "written with fewer and wider groups, filled up with zeros",
        "convolution_as_product": "written as a matrix product",
        "product_as_convolution": "written as a 1×1 convolution",
        "product_as_sum": "written as a sum of elementwise products",
        "broadcast_as_product": "written as a matrix product, without the broadcast before it",
        "sum_as_product": "written as a product with a row of ones",
        "resize_as_products": "written as one matrix product for each axis",
        "running_sum_as_product": "written as a product with a triangle of ones",
        "kernel_as_product": "written with one matrix product for all its support vectors",
        "transform_as_product": "written as a matrix product",
        "fixed_sizes": "with the sizes fixed",
        "rows_singly": "with one row at a time",
        "cut_padding": "with each row cut to its mask",
    },
    "lossy": {
        "fp64_as_fp32": "written in 32-bit floats, not in 64-bit ones",
        "int8_gru": "as a Scan of int8 products",
    },
    "": {
        "weight_values": "with fresh weights of the same shape",
        "input_values": "with fresh inputs of the same shape",
        "awkward_sizes": "with larger sizes ({detail})",
        "one_thread": "on one thread",
        "thread_count": "with {detail}",
        "more_threads": "with {detail}",
        "session_options": "with the defaults",
        "unsorted_batches": "with the same rows sorted by length",
        "repeated_prefix": "with only the last position",
        "small_batches": "with several calls' rows in one batch",
    },
}
# The fixes that changed the precision when a search still tried each fix only once.
_PRECISIONS = "fp16 bf16 int8_static int8_dynamic int8_per_token".split()
_PRECISIONS += "weights_8bit weights_8bit_fine weights_4bit".split()


def _from_version_3(document: dict[str, Any]) -> None:
    """Upgrade format 3 to 4: split `search` into request, log and result, and fill new fields."""
    search = document.get("search") or {}
    # The searches for a program's models have no code of their own, so this is not done for them.
    if search.get("best") is not None and not search.get("code"):
        search["code"] = _missing_code(document, search)
    for recording in (document, *document.get("searches", [])):
        recording["format_version"] = 4
        for measurement in recording["measurements"]:
            for experiment in measurement.get("experiments", []):
                _describe_experiment(experiment)
        if recording.get("search"):
            _split_search(recording)
    if program := document.get("program"):
        if program.get("elapsed_ms") is None:
            program["elapsed_ms"] = program["inside_ms"]
        for use in (use for use in program["uses"] if not use.get("config")):
            # At first only these parts of a session's config were saved.
            use["config"] = {k: [use[k]] for k in ("provider", "threads", "python") if use.get(k)}
    if proof := document.get("proof"):
        proof["needs_rerun"] = proof.get("replayed_only") == "--rerun was not given"
        proof["trials"] = [_log_entry(trial) for trial in proof.get("trials", [])]


def _describe_experiment(experiment: dict[str, Any]) -> None:
    key = experiment["key"]
    effect = next((effect for effect in _CHANGES if key in _CHANGES[effect]), "")
    change = _CHANGES[effect].get(key, key).replace("{detail}", experiment.get("detail", ""))
    experiment |= {"effect": effect, "change": change}


def _log_entry(trial: dict[str, Any]) -> dict[str, Any]:
    """Convert a saved tuning trial to a log entry, adding the `change` field if it lacks one."""
    change = trial.get("change") or {"name": trial["fix"], "slot": trial["fix"]}
    stopped = trial.get("stopped") or trial.get("reason") == _OUT_OF_TIME
    return trial | {"type": "Trial", "change": change, "stopped": stopped}


def _split_search(recording: dict[str, Any]) -> None:
    search = recording.pop("search")
    trials = search.get("attempts", [])
    # At first a search tried each fix once, and saved neither its change nor its candidate.
    best: dict[str, Any] = {}
    for trial in (trial for trial in trials if not trial.get("change")):
        key = trial["fix"].removesuffix("_mixed")
        slot = "precision" if key in _PRECISIONS else key
        excluded = trial["layers"] if key != trial["fix"] else []
        trial["change"] = {"name": trial["fix"], "slot": slot, "rule": key, "excluded": excluded}
        changes = dict(sorted((best | {slot: trial["change"]}).items()))
        trial["candidate"] = list(changes.values())
        if trial["status"] == "kept":
            best, search["winner"] = changes, trial["candidate"]
        # There was no status yet for a trial whose interval left room for a gain of 6%.
        is_open = trial["status"] == "no gain" and trial.get("ratio") and not trial.get("reason")
        if is_open and (trial.get("ratio_low") or 0) * 1.06 < 1:
            trial["reason"] = "too noisy to tell"
    search["out_of_time"] = search.get("unconfirmed") == _OUT_OF_TIME
    if settings := search.get("settings"):
        # At first a CUDA graph and a compile cache were listed among the provider's options.
        provider, options = provider_named(settings["provider"]), settings["provider_options"]
        binding = settings.setdefault("io_binding_options", {})
        if (replay := options.pop(provider.replay_option, "")).lower() in ("1", "true"):
            binding.setdefault(provider.replay_option, replay)
        for key in provider.cache_options("") if provider.cache_options else ():
            options.pop(key, None)
    # The request and the result each take their own fields, and ignore the rest.
    recording |= {"request": search, "result": search, "log": list(map(_log_entry, trials))}


def _missing_code(document: dict[str, Any], search: dict[str, Any]) -> str:
    """Generate the Python code that loads the tuned model, which the oldest files did not save."""
    case = msgspec.convert(document["measurements"][search["best"]]["case"], Case)
    path = "best.onnx" if search.get("changed_model") else document["sources"][0].get("file", "")
    built_in = document.get("machines", {}).get(case.host, {}).get("built_in", ())
    settings = msgspec.convert(document.get("settings", {}), Settings)
    return config_for(case, Path(path).expanduser(), settings, built_in).code()


def migrated(document: dict[str, Any]) -> dict[str, Any]:
    """Return a decoded `profile.json` in the current format. The argument is changed too."""
    steps = {1: _from_version_1, 2: _from_version_2, 3: _from_version_3}
    for version in range(document["format_version"], FORMAT_VERSION):
        steps[version](document)
    return document | {"format_version": FORMAT_VERSION}
