"""The saved raw times of one turn, which is a short run of one case's calls."""

from msgspec import Struct, field


class LoadInterval(Struct, frozen=True, omit_defaults=True):
    """The timings of one interval of a load test. Calls still queued carry over to the next."""

    # For each call: the time from when it was due until it started, and the time that it ran.
    waits_ms: list[float]
    runs_ms: list[float]
    span_s: float
    cpu_s: float
    # How late a free caller started, for each call that did not have to queue.
    late_ms: list[float] = []
    # Straight afterwards, a call's usual time and processor time when calls follow each other.
    back_to_back_ms: float = 0.0
    back_to_back_cpu_ms: float = 0.0
    # The share of those calls' time in calls that other programs disturbed. None if unknown.
    busy_share: float | None = None


class GpuState(Struct, frozen=True, omit_defaults=True):
    """What NVIDIA's driver said of a GPU just after a turn. None stands for unknown."""

    sm_mhz: int | None = None
    memory_mhz: int | None = None
    power_w: float | None = None
    temperature_c: int | None = None
    # Why it held its clocks down, such as "temperature".
    throttled_by: tuple[str, ...] = ()
    # The utilization that other programs caused, from 0 to 1, if that was enough to matter.
    other_jobs: float = 0.0


class Turn(Struct, frozen=True, omit_defaults=True):
    """The latencies of one short run of one configuration, with the profiler off."""

    round: int
    start_s: float
    calls_ms: list[float]
    # How often the workers had been restarted before this round.
    restart: int = field(default=0, name="block")
    without_copies_ms: list[float] = []
    # The indices of the calls during which a thread waited for a core, or another job used the
    # GPU. None if that is unknown.
    disturbed: list[int] | None = None
    # The time to copy the inputs to the device and the outputs back, each measured by itself.
    copies_ms: tuple[float, float] | None = None
    # With many samples, each of `calls_ms` is the weighted mean of one pass through the timed ones.
    # This holds the single calls of each pass.
    samples_ms: list[list[float]] = []
    # Where a call generates tokens, the time for each token in the turn's median call.
    steps_ms: list[float] = []
    # Under load, `calls_ms` count from when each call was due, and this has their parts.
    load_interval: LoadInterval | None = field(default=None, name="spell")
    # The processor time of a mean call, or pass. Other programs hardly change it. 0 if unknown.
    cpu_ms: float = 0.0
    gpu: GpuState | None = None

    @property
    def clean_ms(self) -> list[float]:
        disturbed = set(self.disturbed or ())
        return [ms for index, ms in enumerate(self.calls_ms) if index not in disturbed]
