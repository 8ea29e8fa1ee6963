"""What `onnxprof run` recorded of a program. The values of its inputs are never saved here."""

from msgspec import Struct, field

from onnxprof.results.settings import Settings

KEPT_FOLDER, KEPT_MODEL = "kept-inputs", "model.onnx"
# The name of the row for all the models past the recorder's limit.
FURTHER_MODELS = "further models"
# Stands for Python's standard library among the packages.
STANDARD = "(standard)"
# A model shares the cores if this share of its calls overlap.
OVERLAPPING = 0.25


class SessionStats(Struct, frozen=True, omit_defaults=True):
    """The loads and calls of a program's sessions that share one model and set of options."""

    model: str
    provider: str
    # The provider that the program wanted first, if it named one.
    asked: str
    threads: int
    spins: bool
    processes: int
    loads: int
    load_ms: float
    calls: int
    total_ms: float
    # The first call of each session. These are part of `calls` and `total_ms`.
    first_calls: int
    first_ms: float
    # The counts of calls that had a new input shape, that overlapped another call, that came just
    # after another session's, and that used I/O binding.
    new_shapes: int
    overlapped: int
    crowded: int
    bound: int
    # The time between its calls and the end of the load or call before each.
    between_ms: float
    # The calls that raised an error. These are part of `calls` and `total_ms` too.
    failed: int = 0
    failed_ms: float = 0.0
    # What the program had put into its options that a replay cannot have.
    unreplayed: list[str] = []
    # The name of its samples' folder within KEPT_FOLDER, and how many there are.
    kept: str = ""
    kept_files: int = 0
    # Whether the model itself is in that folder too, as it had no lasting file.
    kept_model: bool = False
    # The share of its time that was at shapes of which a sample was kept.
    covered: float = 0.0
    # Whether a call takes what an earlier one returned.
    has_state: bool = False
    # The program's interpreter if it is not onnxprof's.
    python: str = ""
    # The indices of its replay in the measurements, and of the same samples in batches.
    replay: int | None = None
    batched: int | None = None
    # Whether the user's options made the replay differ from the program's own settings.
    overridden: bool = False
    # The settings that open an equal session, and the program's line that first opened one.
    config: Settings | None = None
    opened_at: str = ""
    # The outputs that none of its calls asked for.
    unread_outputs: list[str] = []
    # The inputs that mostly stayed equal from one call to the next, while others changed.
    held_inputs: list[str] = []
    # How many of the kept samples differ from each other.
    distinct_files: int = 0


class Function(Struct, frozen=True, array_like=True):
    name: str
    file: str
    line: int
    # The installed package that it is from. It is `STANDARD`, or empty for the user's own code.
    package: str


class Stack(Struct, frozen=True, omit_defaults=True):
    """A sampled Python call stack of the program, and the time that was spent in it."""

    # The indices of its functions, the outermost first, and the line that each was at.
    functions: list[int]
    lines: list[int]
    ms: float
    # What the stack ends in, if that is not Python code: an import, compiling a module for an
    # import, a call or a load.
    work: str = ""
    # The package that was imported, or the model that was called.
    name: str = ""


class Program(Struct, omit_defaults=True):
    command: str
    wall_ms: float
    # The time in loads and calls. Within a process, calls that overlap count once.
    inside_ms: float
    # The part of `wall_ms` in which any load or call was going on.
    elapsed_ms: float
    recorder_ms: float
    # The most processes that were using the runtime at one time.
    side_by_side: int
    sessions: list[SessionStats] = field(name="uses")
    # The exit status. Below 0, the signal that killed it.
    status: int = 0
    stopped: bool = False
    # The folder that holds KEPT_FOLDER.
    folder: str = ""
    # The sampled stacks of the processes that used the runtime.
    functions: list[Function] = []
    stacks: list[Stack] = []

    @property
    def busy_ms(self) -> float:
        return min(self.elapsed_ms, self.wall_ms)

    @property
    def overlap(self) -> float:
        """Return the average number of model loads and calls running at once, while any ran."""
        summed_ms = sum(stats.total_ms + stats.load_ms for stats in self.sessions)
        return max(summed_ms / self.busy_ms, 1) if self.busy_ms else 1

    def shares_cores(self, stats: SessionStats) -> bool:
        """Return whether a model's inference calls competed for the CPU with concurrent calls."""
        return self.side_by_side > 1 or stats.overlapped > OVERLAPPING * stats.calls

    @property
    def failed(self) -> bool:
        return bool(self.status) and not self.stopped
