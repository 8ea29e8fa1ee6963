"""The contents of `profile.json`: raw samples, from which every view is computed on demand.

Saved files must open in every later release. A new field needs a default. Any other change needs
a new `FORMAT_VERSION`, a migration in `storage.py` and a fixture in `tests/fixtures/`.
"""

from datetime import UTC, datetime
from importlib.metadata import version
from typing import Literal

from msgspec import Struct

from onnxprof.results.case import Case
from onnxprof.results.settings import Settings

FORMAT_VERSION = 1
# The reason that a case has until its first turn.
NOT_MEASURED = "not measured: the run ended first"

Kind = Literal["profile", "compare", "tune", "ops"]
Status = Literal["ok", "failed", "skipped"]
Timing = Literal["host", "device", "synchronised", "launch"]
Origin = Literal["model", "inserted", "unknown"]


class Turn(Struct, omit_defaults=True):
    """One case's timed calls in one round, with the profiler off."""

    round: int
    start_s: float
    calls_ms: list[float]
    # Rounds are grouped in blocks where the workers were restarted between them.
    block: int = 0
    without_copies_ms: list[float] = []


class Probe(Struct):
    """What the profiler cost in one profiled turn, from a chain of trivial nodes."""

    round: int
    # Added to the duration of a node with few, and with many, dimensions to format.
    small_us: float
    large_us: float
    # Spent between two nodes: in the chain, in the model, and in the model's If and Loop bodies.
    gap_us: float
    model_gap_us: float
    body_gap_us: float


class Kernel(Struct, omit_defaults=True):
    """A node that the runtime executed. Counts and times are per inference call."""

    name: str
    op_type: str
    # Uncorrected self time, one value for each profiled turn.
    turns_us: list[float]
    provider: str | None = None
    origin: Origin = "unknown"
    layers: list[str] = []
    layer_types: list[str] = []
    module: str = ""
    # The If, Loop or Scan body, or the compiled partition, that it ran in.
    within: str = ""
    calls: float = 1.0
    nested_calls: float = 0.0
    # Timed by the device or the provider, so free of the profiler's cost.
    from_device: bool = False
    implementation: str = ""
    # Integer arithmetic on shapes, which every provider leaves on the CPU on purpose.
    shape_arithmetic: bool = False
    inputs: list[tuple[str, list[int]]] = []
    outputs: list[tuple[str, list[int]]] = []
    macs: int | None = None
    flops: int | None = None
    read_bytes: int | None = None
    written_bytes: int | None = None
    parameter_bytes: int | None = None


class Input(Struct):
    """One model input as it was fed, and where its shape and values came from."""

    name: str
    dtype: str
    shape: list[int] | None
    values: str
    flags: str


class Operator(Struct, omit_defaults=True):
    """What an operator benchmark computed."""

    suite: str
    name: str
    pass_: str
    dtype: str
    flops: int | None = None
    bytes: int | None = None
    error: float | None = None
    # The layers of the user's model that have this shape.
    layers: list[str] = []


class Measurement(Struct, omit_defaults=True):
    """Everything measured for one case."""

    case: Case
    status: Status = "skipped"
    reason: str = ""
    notes: list[str] = []
    # Cases took turns with each other only if their host and group are the same.
    group: int = 0
    runtime: str = ""
    provider_options: dict[str, str] = {}
    inputs: list[Input] = []
    # When its first workers were started, and when its last turn ended, in seconds since 1970.
    started_at: float | None = None
    ended_at: float | None = None
    turns: list[Turn] = []
    load_ms: float | None = None
    first_run_ms: float | None = None
    peak_rss_mb: float | None = None
    peak_device_mb: float | None = None
    # Time inside inference calls of the model, warm-up and profiled calls included.
    inference_s: float = 0.0
    timing: Timing | None = None
    kernels: list[Kernel] = []
    probes: list[Probe] = []
    # The name and type of each layer that no kernel computes.
    folded: list[tuple[str, str]] = []
    output_error: float | None = None
    operator: Operator | None = None

    def fail(self, reason: str) -> None:
        self.status, self.reason = "failed", reason

    def skip(self, reason: str) -> None:
        self.status, self.reason = "skipped", reason


class Ceiling(Struct):
    """The best rates that a provider reached on one host with one thread count."""

    host: str
    provider: str
    threads: int
    # By the arithmetic's precision: fp32, fp16, int8.
    gflops_per_s: dict[str, float]
    gb_per_s: float


class Machine(Struct, omit_defaults=True):
    """A host that ran workers."""

    system: str
    cpu: str
    instruction_sets: list[str]
    # The cores that this process may use, and the logical CPUs that the machine has.
    cores: int
    logical_cpus: int
    memory_mb: float
    gpus: list[str] = []
    versions: dict[str, str] = {}


class Source(Struct, omit_defaults=True):
    """A model, log or trace as the user named it."""

    name: str
    given: str
    # The ONNX file that was measured. Empty for a model that was only in memory.
    file: str = ""
    sha256: str = ""
    # Of its external data and the user's inputs, which a resumed run must find unchanged too.
    data_sha256: list[str] = []
    weights: str = ""
    layers: int | None = None
    weight_bytes: int | None = None


class Search(Struct, omit_defaults=True):
    """What `tune` was asked for and what it chose. Cases are indices into the measurements."""

    goal: Literal["throughput", "latency"]
    max_p95_ms: float | None = None
    max_error: float | None = None
    default: int | None = None
    best: int | None = None
    nearest_miss: int | None = None
    # Whether the winner runs a converted or rebatched copy, saved as best.onnx.
    changed_model: bool = False


class Recording(Struct, kw_only=True):
    """One run of onnxprof."""

    format_version: int = FORMAT_VERSION
    kind: Kind
    onnxprof: str
    created: str
    # Where the samples come from: onnxprof's workers, or a file written by something else.
    measured_by: Literal["onnxprof", "trace", "caffe2"] = "onnxprof"
    command: str = ""
    settings: Settings = Settings()
    each_host: bool = False
    sources: list[Source] = []
    machines: dict[str, Machine] = {}
    measurements: list[Measurement] = []
    ceilings: list[Ceiling] = []
    notes: list[str] = []
    interrupted: bool = False
    # A comparison's cases: the indices of A and of B in the measurements.
    pairs: list[tuple[int, int]] = []
    paired: bool = True
    search: Search | None = None

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def next_group(self) -> int:
        return max((m.group for m in self.measurements if m.turns), default=-1) + 1


def new_recording(kind: Kind, settings: Settings | None = None) -> Recording:
    return Recording(
        kind=kind,
        onnxprof=version("onnxprof"),
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        settings=settings or Settings(),
    )
