"""The contents of `profile.json`: raw samples, from which every view is computed on demand.

Saved files must open in every later release. A new field needs a default. Any other change needs
a new `FORMAT_VERSION`, a migration in `migrations.py` and a fixture in `tests/fixtures/`.
"""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace
from typing_extensions import TypeVar

from onnxprof._version import __version__
from onnxprof.results.measurement import Measurement
from onnxprof.results.program import Program
from onnxprof.results.program_validation import ProgramValidation
from onnxprof.results.settings import Settings
from onnxprof.results.tune import LogEntry, Trial, TuneRequest, TuneResult, standing_trials

FORMAT_VERSION = 4


class Peak(Struct, frozen=True):
    """The peak compute and peak bandwidth of a provider, on one host with one thread count."""

    host: str
    provider: str
    threads: int
    # By the arithmetic's precision: fp32, fp16, int8.
    gflops_per_s: dict[str, float]
    gb_per_s: float
    # The peak was interleaved with this group, and holds for later ones until there is another.
    group: int = 0
    # The elements of a Sigmoid that it computes in a nanosecond, or 0 if that was not measured.
    sigmoids_per_ns: float = 0.0


class Machine(Struct, frozen=True, omit_defaults=True):
    """The hardware and software of a host that ran workers."""

    system: str
    cpu: str
    instruction_sets: list[str]
    # The cores that this process may use, and the logical CPUs that the machine has.
    cores: int
    logical_cpus: int
    memory_mb: float
    gpus: list[str] = []
    versions: dict[str, str] = {}
    # The providers that are part of its runtime, as the runtime spells them. Plugins are not.
    built_in: list[str] = []
    # The providers that imitated their device on its CPU.
    simulated: list[str] = []


class Source(Struct, omit_defaults=True):
    """A model, log or trace that the user named, and the file that it resolved to."""

    name: str
    given: str
    # The ONNX file that was measured. Empty for a model that was only in memory.
    file: str = ""
    sha256: str = ""
    # The hashes of its external data and of the user's inputs. A resumed run checks them too.
    data_sha256: list[str] = []
    weights: str = ""
    layers: int | None = None
    weight_bytes: int | None = None
    # If onnxprof exported it from PyTorch, the file for each --size, or for "" without one.
    exports: dict[str, str] = {}

    def file_at(self, sizes: Sequence[str]) -> Path:
        """Return the ONNX file to run at the first of these resolutions."""
        return Path(self.exports.get(sizes[0], self.file) if sizes else self.file)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class Recording(Struct, kw_only=True, tag_field="kind"):
    """The raw results of one run of onnxprof. Each kind of result has a subclass.

    The module in `report/kinds/` that is named after a subclass's tag displays it.
    """

    format_version: int = FORMAT_VERSION
    onnxprof: str = __version__
    created: str = field(default_factory=_now)
    # Where the samples come from: onnxprof's workers, or a file written by something else.
    measured_by: Literal["onnxprof", "trace", "caffe2"] = "onnxprof"
    command: str = ""
    # The git commit that was checked out in the working folder, if there was one.
    commit: str = ""
    settings: Settings = Settings()
    sources: list[Source] = []
    machines: dict[str, Machine] = {}
    measurements: list[Measurement] = []
    peaks: list[Peak] = field(default_factory=list, name="ceilings")
    notes: list[str] = []
    interrupted: bool = False

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def has_results(self) -> bool:
        return any(m.turns or m.overload for m in self.measurements)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def keeper(self, held: Sequence[Measurement]) -> Callable[[Sequence[Measurement]], None]:
        """Return a callback that replaces `held` in `self.measurements` with updated copies."""
        position = {id(measurement): index for index, measurement in enumerate(self.measurements)}
        places = [position[id(measurement)] for measurement in held]

        def keep(newer: Sequence[Measurement]) -> None:
            for index, measurement in zip(places, newer, strict=True):
                self.measurements[index] = measurement

        return keep

    def next_group(self) -> int:
        return max((m.group for m in self.measurements if m.turns or m.overload), default=-1) + 1


class ProfileRecording(Recording, kw_only=True, tag="profile"):
    each_host: bool = False


class OpsRecording(Recording, kw_only=True, tag="ops"):
    pass


class CompareRecording(Recording, kw_only=True, tag="compare"):
    # The indices of A and of B in the measurements, and whether the two were interleaved.
    pairs: list[tuple[int, int]] = []
    paired: bool = True
    # The limit on B's error, and the share by which B may be slower.
    max_error: float | None = None
    fail_above: float | None = None


class TuneRecording(Recording, kw_only=True, tag="tune"):
    request: TuneRequest
    # Entries are only ever added.
    log: list[LogEntry] = []
    result: TuneResult = field(default_factory=TuneResult)

    @property
    def trials(self) -> list[Trial]:
        return standing_trials(self.log)

    def conclude(self, **fields: Any) -> None:
        """Update the given fields of `self.result`."""
        self.result = replace(self.result, **fields)


class RunRecording(Recording, kw_only=True, tag="run"):
    program: Program = field(default_factory=lambda: Program("", 0, 0, 0, 0, 0, []))

    @property
    def has_results(self) -> bool:
        return bool(self.program.sessions)


class ProgramTuneRecording(RunRecording, kw_only=True, tag="tune_program"):
    # The search for each of its models.
    searches: list[TuneRecording] = []
    validation: ProgramValidation = field(name="proof")


def compared_pairs(recording: Recording) -> list[tuple[int, int]]:
    """Return the (A, B) measurement indices of a `compare` result, or [] for any other result."""
    return recording.pairs if isinstance(recording, CompareRecording) else []


AnyRecording = (
    ProfileRecording
    | OpsRecording
    | CompareRecording
    | TuneRecording
    | RunRecording
    | ProgramTuneRecording
)
# Makes tables and views generic in their kind of recording.
Kind = TypeVar("Kind", bound=Recording, default=Recording, covariant=True)
