"""Everything that was measured of one case, as it is saved."""

import statistics
from collections.abc import Sequence
from enum import StrEnum
from typing import Any, Literal, Self

from msgspec import Struct, field
from msgspec.structs import replace

from onnxprof.results.case import Case
from onnxprof.results.score import Score
from onnxprof.results.turn import GpuState, LoadInterval, Turn

# Where most turns were disturbed, a figure needs at least this many that were not.
MIN_CLEAN_TURNS = 4
Timing = Literal["host", "device", "synchronised", "launch"]
Origin = Literal["model", "inserted", "unknown"]


def enough_clean(clean: int, turns: int) -> bool:
    """Return whether enough of a case's `turns` were `clean`: undisturbed by other programs."""
    return clean > 0 and clean >= min(MIN_CLEAN_TURNS, turns / 2)


class Status(StrEnum):
    # A case is pending until its first turn, and stays so if the run ends before that.
    PENDING = "pending"
    OK = "ok"
    FAILED = "failed"
    SKIPPED = "skipped"


class Fault(StrEnum):
    """The kinds of failure that onnxprof handles in a special way."""

    OUT_OF_MEMORY = "out_of_memory"
    NO_KERNEL = "no_kernel"
    NO_DEVICE = "no_device"
    NO_KERNEL_IMAGE = "no_kernel_image"


class ProfilerOverhead(Struct, frozen=True):
    """The time that ONNX Runtime's profiler adds to a node, measured on trivial nodes."""

    round: int
    # What the profiler added to the duration of a node with few dimensions, and of one with many.
    small_us: float
    large_us: float
    # The time between two nodes: in the chain, in the model, and in the model's bodies.
    gap_us: float
    model_gap_us: float
    body_gap_us: float
    restart: int = field(default=0, name="block")
    # With blocking launches, what waiting for the device adds to a launch.
    launch_us: float = 0.0
    # With times from the device, how long it worked in a call.
    device_busy_us: float | None = None


class Clocking(Struct, frozen=True):
    """The measurement overhead in one turn whose kernels were timed by inserted timestamp nodes."""

    round: int
    # What one timestamp node cost, and the time that a call spent before and after its kernels.
    clock_us: float
    call_us: float
    restart: int = field(default=0, name="block")


class Quickest(Struct, frozen=True):
    """Marks kernel times as each kernel's minimum, because too few calls ran undisturbed."""

    calls: int
    # The share of the time that falls on other kernels in one half of the calls than in the other.
    disagreement: float | None = None


class Edge(Struct, frozen=True, array_like=True):
    """A tensor that a kernel reads or writes, with its element type and shape if they are known."""

    # Its other end: a kernel's index in the list, or the name of a model's input or output.
    end: int | str
    tensor: tuple[str, list[int]] | None = None


class Kernel(Struct, frozen=True, omit_defaults=True):
    """A node that the runtime executed. Counts and times are per inference call."""

    name: str
    op_type: str
    # Uncorrected self time, one value for each undisturbed turn.
    turns_us: list[float]
    provider: str | None = None
    origin: Origin = "unknown"
    layers: list[str] = []
    layer_types: list[str] = []
    module: str = ""
    # The If, Loop or Scan body, or the compiled partition, that it ran in.
    within: str = ""
    calls: float = 1.0
    # In a trace, the calls of the nodes in its bodies. With timestamps, how often a body started.
    nested_calls: float = 0.0
    # Timed by the device or the provider, so free of the profiler's cost.
    from_device: bool = False
    implementation: str = ""
    # The kernels that it launched on the device, the longest first.
    device_kernels: list[str] = []
    # Integer arithmetic on shapes, which every provider leaves on the CPU on purpose.
    shape_arithmetic: bool = False
    inputs: list[tuple[str, list[int]]] = []
    outputs: list[tuple[str, list[int]]] = []
    macs: int | None = None
    flops: int | None = None
    read_bytes: int | None = None
    written_bytes: int | None = None
    parameter_bytes: int | None = None
    # Its time in the quickest sample and in the slowest, less the cost of any timestamps.
    extremes_us: tuple[float, float] | None = None
    # The size of all the results that are alive while it runs.
    live_bytes: int | None = None
    weights: list[tuple[str, list[int]]] = []
    kind: str = ""
    # The shapes of its layers' tensors in the user's model. The runtime may pad or transpose them.
    layer_inputs: list[list[int]] = []
    layer_outputs: list[list[int]] = []
    # Whether its shapes differ between calls. Those that are given are then the first call's.
    shapes_vary: bool = False
    # Those of its main layer's attributes that are settings.
    attributes: dict[str, Any] = {}
    # (file:line, text) for the line that computes it, and for the one that defines its module.
    source_lines: tuple[tuple[str, str], ...] = ()
    # For an inserted kernel, the layer that makes it necessary.
    caused_by: str = ""
    # Where the provider names no implementation: the likely one, and why that is slow.
    inferred_implementation: str = ""
    implementation_note: str = ""
    # What it reads other than weights, and the outputs of the model that it writes.
    reads: list[Edge] = []
    writes: list[Edge] = []

    @property
    def main_layer(self) -> str:
        """The name of its first layer, or its own name if it computes none."""
        return self.layers[0] if self.layers else self.name


class Alive(Struct, frozen=True):
    """A tensor that is held in memory when a call's memory use peaks."""

    tensor: str
    layer: str
    bytes: int
    # The layer that reads it last, and how many other layers' kernels run until then.
    read_by: str
    held_over: int


class Resident(Struct, frozen=True):
    """A worker's resident memory in MB, read at each stage from its start to its calls."""

    runtime_mb: float
    loading_peak_mb: float
    loaded_mb: float
    fed_mb: float
    calling_peak_mb: float


class GpuUse(Struct, frozen=True, omit_defaults=True):
    """The NVIDIA GPU that a case ran on, and the energy that it used under back-to-back calls."""

    model: str
    highest_sm_mhz: int | None = None
    # Both are for the whole board: its mean power, and its energy for one call.
    power_w: float | None = None
    energy_mj: float | None = None


class Input(Struct, frozen=True):
    """One model input as it was fed, and where its shape and values came from."""

    name: str
    dtype: str
    shape: list[int] | None
    values: str
    flags: str
    # What was guessed about it that decides how much work is done.
    guessed: tuple[str, ...] = ()


class Sample(Struct, frozen=True):
    """The name and shapes of one set of model inputs from the user's data, without its values."""

    name: str
    shapes: str
    # The share of all calls that it stands for. It is 0 if another sample is timed in its place.
    weight: float


class Generation(Struct, frozen=True):
    """The tokens that a decoder generated in one call, and the size of its key-value cache."""

    # The tokens that the decoder starts from. After an encoder, that is only its start token.
    prompt_tokens: int
    # Those of the batch's first sequence.
    tokens: list[int]
    # The cache's size after the last token, and whether it was updated in place.
    cache_mb: float
    shared: bool


class Padding(Struct, frozen=True):
    """How much of the user's batches their attention mask marks as padding."""

    mask: str
    batches: int
    # The share of all positions, and the least and the greatest share in one call.
    share: float
    least: float
    most: float
    # The share of all positions that lie past the longest row of their batch.
    past_longest: float
    # Whether the model takes only one length.
    is_fixed_length: bool


class Cause(Struct, frozen=True, omit_defaults=True):
    """A cause of slowness that was found in a case, and the layers that it affects."""

    key: str
    layers: list[str] = []
    detail: str = ""


class Operator(Struct, frozen=True, omit_defaults=True):
    """The operator that an operator benchmark ran, and the work that it did."""

    suite: str
    name: str
    pass_: str
    dtype: str
    flops: int | None = None
    bytes: int | None = None
    error: float | None = None
    # The layers of the user's model that have this shape.
    layers: list[str] = []


class Experiment(Struct, frozen=True, omit_defaults=True):
    """The times with and without one change, which was made to find out why a call is slow."""

    # The key of a pass, or of a diagnostic.
    key: str
    # A description of the change, which completes "a call takes 3 ms ...".
    change: str
    # The time as it was and with the change, for each undisturbed round.
    before_ms: list[float]
    after_ms: list[float]
    # Whether the pass keeps the outputs. It is empty if the change is not a pass.
    effect: Literal["", "exact", "lossy"] = ""
    # The layers that were extracted from the model and timed. Without any, whole calls were timed.
    extracted: list[str] = field(default_factory=list, name="lifted")
    # The layers that the change applies to: the extracted ones, and others like them.
    layers: list[str] = []
    # The text for `{detail}` in the diagnostic's sentences.
    detail: str = ""
    # How many whole calls one time stands for.
    calls: int = 1


class Measurement(Struct, frozen=True, omit_defaults=True):
    """Everything measured for one case. It is immutable, so adding results creates a copy."""

    case: Case
    status: Status = Status.PENDING
    # Why the case failed or was skipped. The reason is for people, and the fault is for code.
    reason: str = ""
    fault: Fault | None = None
    notes: Sequence[str] = []
    # Cases were interleaved with each other only if their host and group are the same.
    group: int = 0
    runtime: str = ""
    provider_options: dict[str, str] = {}
    inputs: Sequence[Input] = []
    # When its first workers were started, and when its last turn ended, in seconds since 1970.
    started_at: float | None = None
    ended_at: float | None = None
    turns: Sequence[Turn] = []
    load_ms: float | None = None
    # The time to load the graph that the runtime saved after optimizing it.
    reload_ms: float | None = None
    first_run_ms: float | None = None
    peak_rss_mb: float | None = None
    peak_device_mb: float | None = None
    # Time inside inference calls of the model, warm-up and profiled calls included.
    inference_s: float = 0.0
    timing: Timing | None = None
    kernels: Sequence[Kernel] = []
    # One of these two has an entry for each value in a kernel's `turns_us`, unless it is imported.
    overheads: Sequence[ProfilerOverhead] = field(default_factory=list, name="probes")
    clockings: Sequence[Clocking] = []
    # The turns that gave no kernel times, because every call in them was disturbed.
    disturbed_turns: int = 0
    # If this is set, each kernel's `turns_us` has a single value.
    quickest: Quickest | None = None
    # The name and type of each layer that no kernel computes.
    folded: Sequence[tuple[str, str]] = []
    # The indices, among the timed samples, of the two that a kernel's `extremes_us` are for.
    extremes: tuple[int, int] | None = None
    output_error: float | None = None
    cosine: float | None = None
    top1: float | None = None
    # How many of the user's samples the three errors above cover. With 0, inputs were generated.
    error_samples: int | None = None
    score: Score | None = None
    # A description of an output that varies in the original and has become constant.
    flattened: str = ""
    # How many samples the user gave, and if they made more than one call, those calls.
    given_samples: int | None = None
    samples: Sequence[Sample] = []
    causes: Sequence[Cause] = []
    operator: Operator | None = None
    generation: Generation | None = None
    # A case that could not keep up with its rate has these instead of turns.
    overload: Sequence[LoadInterval] = []
    weight_bytes: int | None = None
    resident: Resident | None = None
    alive: Sequence[Alive] = []
    # Whether an interrupt ended its rounds.
    cut_short: bool = False
    # The inputs that were the same in every sample, and the outputs that a program never asked for.
    steady_inputs: Sequence[str] = []
    unread_outputs: Sequence[str] = []
    # The inputs that a program kept equal from one call to the next, while it changed others.
    held_inputs: Sequence[str] = []
    padding: Padding | None = None
    # What was varied to find the causes of its time, and how long that took.
    experiments: Sequence[Experiment] = []
    experiments_s: float = 0.0
    # How it was measured. Unlike `notes`, these do not change what a reader should do.
    method_notes: Sequence[str] = []
    gpu: GpuUse | None = None

    @property
    def gpu_states(self) -> list[GpuState]:
        return [turn.gpu for turn in self.turns if turn.gpu]

    @property
    def load_intervals(self) -> list[LoadInterval]:
        return [*self.overload, *(turn.load_interval for turn in self.turns if turn.load_interval)]

    @property
    def runtime_name(self) -> str:
        """Return the runtime's name and version. ONNX Runtime's is saved as a bare number."""
        return f"onnxruntime {self.runtime}" if self.runtime[:1].isdigit() else self.runtime

    @property
    def may_run(self) -> bool:
        return self.status in (Status.PENDING, Status.OK)

    @property
    def timed_samples(self) -> list[Sample]:
        return [sample for sample in self.samples if sample.weight]

    @property
    def shapes_vary(self) -> bool:
        return len({sample.shapes for sample in self.timed_samples}) > 1

    def samples_ms(self) -> list[float]:
        """Return each input sample's median latency, preferring runs free of background load."""
        passes = [
            (index in (turn.disturbed or ()), times)
            for turn in self.turns
            for index, times in enumerate(turn.samples_ms)
        ]
        chosen = [times for disturbed, times in passes if not disturbed] or [t for _, t in passes]
        return [statistics.median(column) for column in zip(*chosen, strict=True)]

    def failed(self, reason: str, fault: Fault | None = None) -> Self:
        return replace(self, status=Status.FAILED, reason=reason, fault=fault)

    def skipped(self, reason: str) -> Self:
        return replace(self, status=Status.SKIPPED, reason=reason)

    def noting(self, *notes: str) -> Self:
        return replace(self, notes=[*self.notes, *notes])

    def noting_method(self, *notes: str) -> Self:
        return replace(self, method_notes=list(dict.fromkeys([*self.method_notes, *notes])))

    @property
    def has_kernel_times(self) -> bool:
        """Return whether the kernels have times that other programs did not distort."""
        turns = len(self.kernels[0].turns_us) if self.kernels else 0
        return enough_clean(turns, turns if self.quickest else turns + self.disturbed_turns)

    def shown_status(self) -> tuple[str, str]:
        """Return the status and its reason as tables show them. A pending case reads "skipped"."""
        if self.status is Status.PENDING:
            return Status.SKIPPED.value, "not measured: the run ended first"
        if self.overload and self.status is Status.OK:
            return "overloaded", "calls arrive faster than they are served"
        return self.status.value, self.reason
