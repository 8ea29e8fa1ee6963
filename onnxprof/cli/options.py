"""Declares and parses the command-line flags that several commands share."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, make_dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

from onnxprof.cli.console import say
from onnxprof.errors import InputError
from onnxprof.results.case import AXES, USE_AXES, Axis
from onnxprof.results.settings import KEYED, METRICS, Settings, flag_of, make_settings

_GROUPS = ("What to sweep", "Inputs", "Quality", "Measuring", "Runtime", "Output")
SWEEP, INPUTS, QUALITY, MEASURING, RUNTIME, OUTPUT = (
    Group(name, sort_key=position) for position, name in enumerate(_GROUPS)
)
SHARE = {"": 1.0, "%": 0.01}


def single_flag(group: Group, text: str, **more: Any) -> Parameter:
    return Parameter(group=group, help=text, **more)


def list_flag(group: Group, text: str, **more: Any) -> Parameter:
    return Parameter(group=group, help=text, consume_multiple=1, json_list=False, **more)


Names = list[str] | None
_AXES = {axis.name: axis for axis in AXES}
# A replay has the inputs and the manner of calling that the program had.
_FOR_MODELS = (_AXES["size"], *USE_AXES)
_CUSTOM_OPS = list_flag(RUNTIME, "Libraries of custom operators.")
_TIMEOUT = single_flag(MEASURING, "Seconds to wait for one load or call. Default: 300.")


class _Flags:
    def settings(self) -> Settings:
        given = {key: text for key, text in vars(self).items() if text is not None}
        options: Any = {key: _parse(key, text) for key, text in given.items()}
        return make_settings(options)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class RuntimeOptions(_Flags):
    provider: Annotated[Names, list_flag(SWEEP, _AXES["provider"].help)] = None
    provider_option: Annotated[
        Names, list_flag(RUNTIME, "KEY=VALUE options for providers other than the CPU.")
    ] = None
    env: Annotated[
        Names,
        list_flag(RUNTIME, "KEY=VALUE environment variables for the processes that run the model."),
    ] = None
    python: Annotated[
        Names, list_flag(RUNTIME, "Measure the onnxruntime that is installed in this Python.")
    ] = None


def _with_flags(base: type, axes: Iterable[Axis]) -> type:
    fields = [(axis.name, Annotated[Names, list_flag(SWEEP, axis.help)], None) for axis in axes]
    return make_dataclass("_Swept", fields, bases=(base,), frozen=True, kw_only=True)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Replaying(_with_flags(RuntimeOptions, (a for a in AXES if a not in _FOR_MODELS))):  # type: ignore[misc]
    runs: Annotated[
        int | None,
        single_flag(
            MEASURING, "Timed calls for each configuration. Default: until the latency is stable."
        ),
    ] = None
    warmup: Annotated[
        int | None, single_flag(MEASURING, "Untimed warm-up calls, after the first call.")
    ] = None
    budget: Annotated[
        float | None,
        single_flag(
            MEASURING,
            "Time limit for measuring, in seconds. Default: 25 for each model; run and compare 20; "
            "ops 3 for each configuration; tune 120, or 300 for a program and 420 with --generate.",
        ),
    ] = None
    timeout: Annotated[float | None, _TIMEOUT] = None
    session_option: Annotated[
        Names, list_flag(RUNTIME, "KEY=VALUE: a session config entry or a SessionOptions field.")
    ] = None
    custom_ops: Annotated[Names, _CUSTOM_OPS] = None
    int8_recipe: Annotated[
        str | None,
        single_flag(RUNTIME, "How to quantize: auto (default), static, static-full, dynamic."),
    ] = None


@dataclass(frozen=True, kw_only=True)
class _InputFlags(_Flags):
    dim: Annotated[
        Names, list_flag(INPUTS, "NAME=N[,N...] sets a dynamic dimension, or sweeps it.")
    ] = None
    shape: Annotated[Names, list_flag(INPUTS, "INPUT=1x3x224x224 sets an input's shape.")] = None
    value: Annotated[Names, list_flag(INPUTS, "INPUT=V[,V...] sets an input's values.")] = None
    inputs: Annotated[
        str | None,
        single_flag(INPUTS, "Your own data: an .npz or .npy file, or a folder of samples."),
    ] = None
    weights: Annotated[
        str | None, single_flag(INPUTS, "A state dict, or the name of torchvision's weights.")
    ] = None


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Extracting(_InputFlags):
    batch: Annotated[Names, list_flag(INPUTS, "The batch size of the inputs.")] = None
    size: Annotated[Names, list_flag(INPUTS, "The resolution of images: 224, or 480x640.")] = None
    threads: Annotated[Names, list_flag(RUNTIME, "Threads to run the model with.")] = None
    custom_ops: Annotated[Names, _CUSTOM_OPS] = None
    timeout: Annotated[float | None, _TIMEOUT] = None


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Timing(_InputFlags, _with_flags(Replaying, [_AXES["size"]])):  # type: ignore[misc]
    """The flags of `ops`, which has no load tests, generation or accuracy."""


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Measuring(_with_flags(Timing, USE_AXES)):  # type: ignore[misc]
    max_drop: Annotated[
        str | None,
        single_flag(
            QUALITY,
            "The accuracy loss that a changed model may have, as in 1%. Lets tune try int8.",
        ),
    ] = None
    metric: Annotated[
        str | None,
        single_flag(
            QUALITY,
            f"{', '.join(METRICS)}, or FILE.py:FUNCTION. Default: chosen from the model's outputs.",
        ),
    ] = None
    labels: Annotated[
        str | None, single_flag(QUALITY, "The array in your samples that holds the ground truth.")
    ] = None


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Output:
    out: Annotated[
        Path | None, single_flag(OUTPUT, "The result folder. Default: a new one under reports/.")
    ] = None
    format: Annotated[str, single_flag(OUTPUT, "table (default), caffe2, json, markdown.")] = (
        "table"
    )
    export: Annotated[
        Names, list_flag(OUTPUT, "Also write files for perfetto, netron or model-explorer.")
    ] = None
    verbose: Annotated[bool, single_flag(OUTPUT, "Print every table, finding and note.")] = False
    open: Annotated[bool, single_flag(OUTPUT, "Open the report in a browser.")] = False


def _parse(key: str, given: Any) -> Any:
    """Turn the text of one flag into the value that `make_settings` takes."""
    flag = flag_of(key)
    if key == "max_drop":
        return quantity(flag, given, SHARE, "1%")
    if key in ("dim", "shape", "value", *KEYED):
        return _pairs(key, given)
    if not (axis := _AXES.get(key)):
        return given
    words = ",".join(given).replace(",", " ").split()
    if not axis.numeric:
        return words
    for text in given:
        _warn_of_commas(flag, text, axis.fractions)
    if axis.fractions:
        return [quantity(flag, word, {"": 1, "/s": 1}, "200") for word in words]
    return _integers(flag, ",".join(given), "[, ]")


def _pairs(key: str, given: list[str]) -> dict[str, Any]:
    flag, pairs = flag_of(key), dict[str, Any]()
    separator = {"dim": "[, ]", "shape": "[,xX× ]"}.get(key)
    for text in given:
        # For --dim and --shape a further = belongs to the name, and otherwise to the value.
        name, equals, value = text.rpartition("=") if separator else text.partition("=")
        if not name or not equals:
            form = "INPUT=SHAPE, as in x=1x3x224x224" if key == "shape" else "NAME=VALUE"
            raise InputError(f"{flag} takes {form}, not {text}. Put models before the options.")
        if name in pairs:
            raise InputError(f"{flag} sets {name} twice. Give it once.")
        if key == "dim":
            _warn_of_commas(flag, value, fractions=False)
        if separator:
            pairs[name] = _integers(f"{flag} {name}", value.strip("[]()"), separator)
        else:
            pairs[name] = value.split(",") if key == "value" else value
    return pairs


def _warn_of_commas(flag: str, text: str, fractions: bool) -> None:
    """Warn if a value such as 1,000 looks like one number, since it will be read as two."""
    inside = r"\d{1,3}(,\d{3})+|\d+,\d" if fractions else r"\d,\d{3}|\d+(,0\d\d)+"
    if re.fullmatch(inside, text):
        say(
            f"warning: {flag} {text} is read as {' and '.join(text.split(','))}. For one number, "
            "write it without a comma."
        )


def _integers(flag: str, text: str, separator: str) -> list[int]:
    words = list(filter(None, re.split(separator, text)))
    for word in words or (["nothing"] if not flag.startswith("--shape") else []):
        if not re.fullmatch(r"-?[0-9]{1,15}", word):
            raise InputError(
                f"{flag} takes whole numbers, not {word}. Put models before the options."
            )
    return list(map(int, words))


def quantity(flag: str, text: str | None, units: dict[str, float], example: str) -> float | None:
    """Parse a number with a unit, such as 5ms, and multiply it by that unit's factor."""
    if text is None:
        return None
    match = re.fullmatch(r"(\d*\.?\d+(?:e-?\d+)?)\s*(\D*)", text.strip().lower())
    if not match or match[2] not in units:
        raise InputError(f"{flag} takes a value such as {example}, not {text}.")
    if units is SHARE and not match[2] and float(match[1]) >= 1:
        say(f"warning: {flag} {text} is read as {float(match[1]):,.0%}. Did you mean {text}%?")
    return float(match[1]) * units[match[2]]
