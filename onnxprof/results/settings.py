"""The user's options, which are checked here for both the command line and the library."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import msgspec
from msgspec import Struct

from onnxprof.errors import InputError, choices
from onnxprof.results.case import AXES, USE_AXES

RECIPES = ("auto", "static", "static-full", "dynamic")
# Each but accuracy is defined by the file of its name in bench/metrics/.
METRICS = "accuracy top1 sequence embedding boxes masks audio values".split()
MAX_RUNS = 1_000_000
MAX_SIDE = 16_384
# Calls are spread over several turns, each of which must keep all the workers busy.
RUNS_PER_WORKER = 60
# The options that take KEY=VALUE pairs. In a comparison, a key that starts with one of the
# prefixes is for that side alone.
KEYED = ("provider_option", "session_option", "env")
SIDE_PREFIXES = ("a:", "b:")

Value = bool | int | float | str
# A side of a square, "480x640", or in a list also (480, 640).
Size = int | str | tuple[int, int]
FilePath = str | os.PathLike[str]


class Options(TypedDict, total=False):
    """The keyword arguments that the measuring functions share. See docs/reference/python.md."""

    batch: int | Iterable[int] | None
    provider: str | Iterable[str] | None
    threads: int | Iterable[int] | None
    precision: str | Iterable[str] | None
    opt: str | Iterable[str] | None
    dim: Mapping[str, int | Iterable[int]] | None
    shape: Mapping[str, Sequence[int]] | None
    value: Mapping[str, Value | Sequence[Value]] | None
    inputs: FilePath | None
    weights: FilePath | None
    int8_recipe: str | None
    runs: int | None
    warmup: int | None
    budget: float | None
    timeout: float | None
    provider_option: Mapping[str, str] | None
    session_option: Mapping[str, str] | None
    env: Mapping[str, str] | None
    custom_ops: FilePath | Iterable[FilePath] | None
    python: FilePath | Iterable[FilePath] | None
    generate: int | Iterable[int] | None
    workers: int | Iterable[int] | None
    rate: float | Iterable[float] | None
    metric: str | Callable[[Any, Any, Any], Any] | None
    labels: str | None
    max_drop: float | None
    size: Size | Iterable[Size] | None


class Settings(Struct, frozen=True, omit_defaults=True):
    """The user's options after validation. An empty tuple, as in `batch=()`, means the default."""

    batch: tuple[int, ...] = ()
    provider: tuple[str, ...] = ()
    threads: tuple[int, ...] = ()
    precision: tuple[str, ...] = ()
    opt: tuple[str, ...] = ()
    dim: dict[str, tuple[int, ...]] = {}
    shape: dict[str, tuple[int, ...]] = {}
    value: dict[str, tuple[Value, ...]] = {}
    inputs: str | None = None
    weights: str | None = None
    int8_recipe: str = "auto"
    runs: int | None = None
    warmup: int | None = None
    budget: float | None = None
    timeout: float = 300.0
    provider_option: dict[str, str] = {}
    session_option: dict[str, str] = {}
    env: dict[str, str] = {}
    custom_ops: tuple[str, ...] = ()
    python: tuple[str, ...] = ()
    generate: tuple[int, ...] = ()
    workers: tuple[int, ...] = ()
    rate: tuple[float, ...] = ()
    # One of `METRICS`, `FILE.py:FUNCTION`, or `NAME()` for a function that was passed from Python.
    metric: str | None = None
    labels: str | None = None
    max_drop: float | None = None
    size: tuple[str, ...] = ()

    @property
    def has_own_metric(self) -> bool:
        return self.metric is not None and self.metric not in METRICS


def flag_of(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def refuse_load_and_quality_options(settings: Settings, command: str) -> None:
    """Raise `InputError` if an option for load testing, text generation or accuracy is set."""
    for name in (*(axis.name for axis in USE_AXES), "metric", "labels", "max_drop"):
        if getattr(settings, name) not in (None, ()):
            raise InputError(f"{command} does not take {flag_of(name)}. Remove it.")


def listed(given: Any) -> list[Any]:
    """Return one value or an iterable of values as a list of plain Python values."""
    several = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    return [_plain(value) for value in (given if several else [given])]


def pick(flag: str, given: Any, known: Iterable[str]) -> tuple[str, ...]:
    """Return the given names in lower case and without repeats. Refuse any that is not known."""
    names = tuple(dict.fromkeys(str(name).lower() for name in listed(given)))
    for name in names:
        if name not in known:
            raise InputError(f"{flag} {name} is unknown. {choices(name, known)}")
    return names


def make_settings(options: Options) -> Settings:
    """Check the options, so that a mistake is refused before anything is exported or run."""
    given: dict[str, Any] = {key: _plain(v) for key, v in options.items() if v is not None}
    for key in given:
        if key not in Settings.__struct_fields__:
            raise InputError(f"{key} is not an option. {choices(key, Settings.__struct_fields__)}")
    if "size" in given:
        given["size"] = _sizes(given["size"])
    for key in given.keys() & {*(axis.name for axis in AXES), "custom_ops", "python"}:
        given[key] = list(dict.fromkeys(listed(given[key])))
    for axis in AXES:
        if axis.choices:
            given[axis.name] = pick(flag_of(axis.name), given.get(axis.name, ()), axis.choices)
    given["int8_recipe"] = pick("--int8-recipe", given.get("int8_recipe") or "auto", RECIPES)[0]
    for key in given.keys() & {"dim", "shape", "value", *KEYED}:
        if not isinstance(given[key], Mapping):
            raise InputError(f"{key} takes a dict, such as {key}={{'name': 1}}.")
        convert = listed if key in ("dim", "shape", "value") else str
        given[key] = {name: convert(value) for name, value in given[key].items()}
    # Results write the home folder as ~, and their paths can be given back as they are.
    for key in given.keys() & {"inputs", "weights"}:
        given[key] = os.path.expanduser(given[key]) if isinstance(given[key], str) else given[key]  # noqa: PTH111
    if "metric" in given:
        given["metric"] = _metric(given["metric"])
    try:
        settings = msgspec.convert(given, Settings)
    except msgspec.ValidationError as error:
        raise InputError(f"An option has the wrong type: {error}.") from error
    _check_numbers(settings)
    if settings.generate and (settings.rate or settings.workers):
        raise InputError(
            "--generate cannot be combined with a load test. Remove it, or remove --rate and "
            "--workers."
        )
    if settings.generate and settings.size:
        raise InputError(
            "--size sets the resolution of images, and --generate has none. Remove one."
        )
    workers = max(settings.workers, default=1)
    if workers > 1 and (settings.runs or MAX_RUNS) < (least := RUNS_PER_WORKER * workers):
        raise InputError(
            f"{workers} workers need --runs {least} or more to overlap. Or remove --runs."
        )
    for key in ("inputs", "custom_ops"):
        for path in listed(getattr(settings, key)):
            if path is not None and not Path(path).exists():
                raise InputError(f"{flag_of(key)} {path} does not exist. Check the path.")
    _check_quality(settings)
    return settings


def _sizes(given: Any) -> list[str]:
    """Write each resolution as HEIGHTxWIDTH."""
    if isinstance(given, tuple) and len(given) == 2 and all(isinstance(n, int) for n in given):
        raise InputError(
            f"size={given} can mean one resolution or two. Give '{given[0]}x{given[1]}' for one, "
            f"or {list(given)} for two."
        )
    sizes = []
    for size in listed(given):
        text = "x".join(map(str, listed(size)))
        if not (match := re.fullmatch(r"([0-9]{1,9})(?:\s*[xX×]\s*([0-9]{1,9}))?", text.strip())):
            raise InputError(
                f"--size takes a side such as 224, or HEIGHTxWIDTH such as 480x640, not {text}."
            )
        height, width = int(match[1]), int(match[2] or match[1])
        if not (0 < height <= MAX_SIDE and 0 < width <= MAX_SIDE):
            raise InputError(f"--size must have sides from 1 to {MAX_SIDE:,}, not {text}.")
        sizes.append(f"{height}x{width}")
    return sizes


def _metric(given: Any) -> str:
    if callable(given):
        return f"{getattr(given, '__name__', 'function')}()"
    file, _, function = str(given).rpartition(":")
    if file.lower().endswith(".py") and function:
        if not Path(file).is_file():
            raise InputError(f"--metric {file} does not exist. Check the path.")
        return str(given)
    if str(given).lower().removesuffix(":").endswith(".py"):
        raise InputError(f"--metric {given} names no function. Give it as FILE.py:FUNCTION.")
    return pick("--metric", str(given).replace("-", "").replace("_", ""), METRICS)[0]


def _check_quality(settings: Settings) -> None:
    drop, is_own = settings.max_drop, settings.has_own_metric
    if drop is not None and not 0 <= drop < (math.inf if is_own else 1):
        allowed = "0 or more" if is_own else "from 0 to under 100%, such as 1% or 0.01"
        raise InputError(f"--max-drop must be {allowed}, not {drop:g}.")
    if settings.labels and not settings.inputs:
        raise InputError("--labels names an array in your samples. Give those with --inputs.")
    if settings.metric == "accuracy" and not settings.labels:
        raise InputError("--metric accuracy needs the true labels. Name them with --labels.")
    if settings.generate and (settings.labels or settings.metric not in (None, "top1")):
        raise InputError(
            "With --generate, quality is measured on the next token. Remove --metric and --labels."
        )


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _check_numbers(settings: Settings) -> None:
    ranges: list[tuple[str, Iterable[float | None], float, float]] = [
        *((flag_of(a.name), getattr(settings, a.name), *a.limits) for a in AXES if a.limits),
        ("--runs", [settings.runs], 1, MAX_RUNS),
        ("--warmup", [settings.warmup], 0, MAX_RUNS),
        *((f"--dim {name}", sizes, 0, math.inf) for name, sizes in settings.dim.items()),
        *((f"--shape {name}", sizes, 0, math.inf) for name, sizes in settings.shape.items()),
    ]
    for flag, numbers, least, most in ranges:
        for number in numbers:
            if number is not None and not least <= number <= most:
                allowed = f"{least} or more" if number < least else f"{most:,} or less"
                raise InputError(f"{flag} must be {allowed}, not {number}.")
    for flag, seconds in (("--budget", settings.budget), ("--timeout", settings.timeout)):
        if seconds is not None and not 0 < seconds < math.inf:
            raise InputError(f"{flag} must be a number of seconds above 0, not {seconds:g}.")
