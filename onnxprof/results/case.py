"""A case is one point of a sweep, and an axis is a setting that a sweep can vary."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct

from onnxprof.text import counted

Phase = Literal["", "generate", "encode", "prefill", "decode"]
Side = Literal["", "A", "B"]


@dataclass(frozen=True)
class Axis:
    """A setting that a sweep can vary, with its flag, its checks, its label and its effect."""

    # Also the name of its field in `Case` and in `Settings`.
    name: str
    help: str
    label: Callable[[Any], str] = str
    # An axis takes numbers within `limits`, or else names. Without `choices`, any name.
    limits: tuple[float, float] | None = None
    fractions: bool = False
    choices: tuple[str, ...] = ()
    # The value to run with when none is asked for. None leaves that to the model or the machine.
    default: Any = None
    # What a value sets in the session, written as it would be for --session-option.
    session_options: Callable[[Any], Mapping[str, str]] = lambda _: {}
    # A setting changes how the work is done. An axis of kind "use" changes how the model is called.
    kind: Literal["setting", "input", "use"] = "setting"

    @property
    def numeric(self) -> bool:
        return self.limits is not None


LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
# Far above any core count; a mistyped 100000 would exhaust the machine's threads.
MAX_THREADS = 1024
MAX_TOKENS = 32_768

# A case's label lists its values in this order.
AXES = (
    Axis(
        "provider",
        "Execution providers, such as cpu, cuda or openvino, or torch for PyTorch. Default: the "
        "CPU, and CUDA if it works.",
    ),
    Axis(
        "precision",
        "fp32, fp16 or int8. A converted copy of the model is timed. For ops, use --dtype.",
        choices=("fp32", "fp16", "int8"),
    ),
    Axis(
        "threads",
        "Thread counts. Default: the usable cores.",
        label=lambda count: counted(count, "thread"),
        limits=(1, MAX_THREADS),
        session_options=lambda count: {"intra_op_num_threads": str(count)},
    ),
    Axis(
        "opt",
        "Graph optimization level: none, basic, extended, all (default).",
        label="opt {}".format,
        choices=tuple(LEVELS),
        default="all",
        session_options=lambda level: {"graph_optimization_level": LEVELS[level]},
    ),
    Axis(
        "batch",
        "Batch sizes. Default: 1, or the model's fixed batch size.",
        label="batch {}".format,
        limits=(1, float("inf")),
        kind="input",
    ),
    Axis(
        "size",
        "Input resolutions, such as 224 or 480x640 (height x width).",
        label="size {}".format,
        kind="input",
    ),
    Axis(
        "generate",
        "Have a decoder generate this many tokens in each call.",
        label=lambda count: counted(count, "token"),
        limits=(1, MAX_TOKENS),
        kind="use",
    ),
    Axis(
        "workers",
        "Concurrent callers that share the session. Without --rate, each calls back to back.",
        label=lambda count: counted(count, "worker"),
        limits=(1, MAX_THREADS),
        kind="use",
    ),
    Axis(
        "rate",
        "Request rates for a load test, in calls a second. Calls arrive at random times.",
        label="{:g} calls/s".format,
        limits=(0.1, 1_000_000),
        fractions=True,
        kind="use",
    ),
)
SETTING_AXES = tuple(axis for axis in AXES if axis.kind == "setting")
USE_AXES = tuple(axis for axis in AXES if axis.kind == "use")


class Case(Struct, frozen=True, omit_defaults=True):
    """The settings of one measured run. A field is None if an imported log or trace omits it."""

    model: str
    provider: str | None = None
    batch: int | None = None
    threads: int | None = None
    precision: str | None = None
    opt: str | None = None
    dims: tuple[tuple[str, int], ...] = ()
    # A decoder is run in phases, a comparison has two sides, and an operator has a pass.
    phase: Phase = ""
    side: Side = ""
    pass_: str = ""
    host: str = ""
    # The provider options that `tune` added to the user's.
    tweaks: tuple[tuple[str, str], ...] = ()
    # The fixes that `tune` applied, and the session options that they set.
    fixes: tuple[str, ...] = ()
    options: tuple[tuple[str, str], ...] = ()
    generate: int | None = None
    # `workers` is set for every case under load, and `rate` for those whose calls arrive at random.
    workers: int | None = None
    rate: float | None = None
    # The resolution of its images, as HEIGHTxWIDTH, if --size set it.
    size: str | None = None

    @property
    def dim_sizes(self) -> list[str]:
        """Return each size from `--dim` as it is typed there, such as `sequence=64`."""
        return [f"{name}={size}" for name, size in self.dims]

    @property
    def variant(self) -> str:
        """Join the comparison side, decoder phase and benchmark pass, as in `B decode`."""
        return " ".join(filter(None, [self.side, self.phase, self.pass_]))

    def values(self) -> dict[str, Any]:
        """Return {field: value} for the fields that are set, in display order.

        The size of a dynamic axis has a key such as `dim sequence`.
        """
        values = {
            "model": self.model,
            "variant": (self.side, self.phase, self.pass_) if self.variant else None,
            **{axis.name: getattr(self, axis.name) for axis in SETTING_AXES},
            "tweaks": self.tweaks or None,
            "fixes": self.fixes or None,
            **{f"dim {name}": size for name, size in self.dims},
            "size": self.size,
            **{axis.name: getattr(self, axis.name) for axis in USE_AXES},
            "host": self.host,
            "batch": self.batch,
        }
        return {field: value for field, value in values.items() if value not in (None, "")}

    def words(self) -> dict[str, str]:
        """Return each field that is set as it is written in an identifier, such as `batch 8`."""
        words = {"model": self.model, "variant": self.variant, "host": f"on {self.host}"}
        words |= {f"dim {name}": f"{name}={size}" for name, size in self.dims}
        words["tweaks"] = " ".join(f"{key}={value}" for key, value in self.tweaks)
        words["fixes"] = " + ".join(self.fixes)
        label = {axis.name: axis.label for axis in AXES}
        return {
            field: words[field] if field in words else label[field](value)
            for field, value in self.values().items()
        }

    def shown_words(self) -> dict[str, str]:
        """Return `words` as a reader sees them. Unlike those, they may change between versions."""
        return self.words() | ({"opt": f"graph optimization {self.opt}"} if self.opt else {})

    def amount(self, field: str) -> int | None:
        """Return a field's value if that is a whole number, the pixels for "size", or else None."""
        if field == "size" and self.size:
            return math.prod(sides(self.size))
        value = self.values().get(field)
        return value if isinstance(value, int) else None


def sides(size: str) -> tuple[int, int]:
    """Return the height and the width of a resolution such as "480x640"."""
    height, width = size.split("x")
    return int(height), int(width)
